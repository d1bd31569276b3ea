"""What `greenroom tune` found, in words."""

from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.engine.exit_reasons import Failure
from greenroom_app.state.settings.labels import setting_name, setting_value


def tuning_summary(result: Json | Failure) -> str:
    if isinstance(result, Failure):
        return f"Tuning failed, and nothing was changed. {result.message}"
    if not result["settings"]:
        return "Nothing was more than 3% faster than the plan, so the plan stands."
    kept = "; ".join(
        f"{setting_name(name)}: {setting_value(name, value)}" for name, value in result["settings"].items()
    )
    return f"Tuning made this model {result['gain']:.0%} faster. {kept}."
