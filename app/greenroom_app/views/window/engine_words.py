"""The engine's state in a word, and the name of the switch that changes it."""

from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.supervisor import Phase

STATUS = {
    Phase.OFF: ("Off", ""),
    Phase.ASLEEP: ("Loads when needed", ""),
    Phase.IDLE: ("Starting", ""),
    Phase.LOADING: ("Loading", ""),
    Phase.READY: ("Ready", "good"),
    Phase.FAILED: ("Stopped", "danger"),
}


def status(launcher: Launcher) -> tuple[str, str]:
    """With its tone."""
    engine, history = launcher.engine, launcher.history
    text, tone = STATUS[engine.phase]
    if engine.phase is Phase.OFF and engine.stopping:
        text = "Stopping"
    elif engine.timing:
        text = "Tuning" if engine.tuning else "Measuring"
    elif engine.phase is Phase.LOADING and engine.stage.total:
        text = f"Loading {min(engine.stage.done / engine.stage.total, 1):.0%}"
    elif history.live and history.stats and history.stats["busy"]:
        running, waiting = len(history.stats["running"]), history.stats["waiting"]
        text = "Working" if running + waiting < 2 else f"{running} running" + f", {waiting} waiting" * bool(waiting)
    return text, tone


def switch_name(launcher: Launcher) -> str:
    if launcher.running:
        return "Free the memory"
    return "Load the model" if launcher.engine.phase is Phase.ASLEEP else "Start the engine"
