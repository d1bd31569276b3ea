"""Gives a command one flag for each engine setting."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from greenroom.settings import SPECS


@dataclass(frozen=True)
class SettingFlags:
    """The setting flags on the command line."""

    overrides: dict[str, object]  # parsed, by setting name
    typed: list[str]  # each flag, then its value if it takes one


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the flags in place of the command's `given` parameter, which then receives them."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = SettingFlags({}, [])
        for spec in SPECS:
            if (value := arguments.pop(spec.name)) is not None:
                given.overrides[spec.name] = value if spec.is_switch else spec.parse(value)
                given.typed.extend([spec.flag] if spec.is_switch else [spec.flag, value])
        command(**arguments, given=given)

    parameters = [own for own in inspect.signature(command).parameters.values() if own.name != "given"]
    for spec in SPECS:
        option = typer.Option(spec.flag, help=spec.help, metavar=spec.metavar, rich_help_panel=spec.group)
        kind = Annotated[bool | None, option] if spec.is_switch else Annotated[str | None, option]
        parameters.append(inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
