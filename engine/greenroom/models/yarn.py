"""YaRN, which stretches RoPE over a longer context. Decimal's logarithm is the same on every platform."""

from decimal import Context, Decimal, localcontext
from functools import cache
from math import ceil, floor, tau


@cache
def frequency_scales(dims: int, base: float, context: int, factor: float, whole_pairs: bool) -> tuple[float, ...]:
    """Each pair's share of its usual frequency. It is 1 for pairs that turn 32 times or more within the original
    `context`, 1 / `factor` for those that turn once or less, and falls evenly between."""
    with localcontext(Context(prec=28)):
        first, last = (float((context / Decimal(tau * n)).ln() / Decimal(base).ln() * dims / 2) for n in (32, 1))
    if whole_pairs:
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    slowed = (min(max((pair - first) / max(last - first, 1e-3), 0), 1) for pair in range(dims // 2))
    return tuple(1 - share + share / factor for share in slowed)


def attention_scale(factor: float) -> float:
    """What the scores are multiplied by: queries and keys each grow by the root of it."""
    growth = 1 + float(Decimal(factor).ln(Context(prec=28))) / 10
    return growth * growth
