"""Settings, between their values by name and their flags on a command line."""

from collections.abc import Mapping, Sequence

from greenroom.settings import SPECS


def to_flags(overrides: Mapping[str, object]) -> list[str]:
    """None, which leaves a setting to the planner or to a governor, has no flag."""
    flags = []
    for spec in SPECS:
        if (value := overrides.get(spec.name)) is not None:
            flags += [spec.flag] * bool(value) if spec.is_switch else [spec.flag, str(value)]
    return flags


def to_overrides(flags: Sequence[str]) -> dict[str, object]:
    """`flags` have passed the command line's checks: each is followed by its value, if it takes one."""
    specs, words = {spec.flag: spec for spec in SPECS}, iter(flags)
    return {spec.name: spec.is_switch or spec.parse(next(words)) for spec in map(specs.__getitem__, words)}
