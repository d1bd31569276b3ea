"""How much VRAM the engine leaves to other programs. When it is oversubscribed, Windows pages it without an error."""

GIB = 1 << 30

ELASTIC_RESERVE_BYTES = 384 * 2**20
"""Where the engine can read the VRAM budget, and so shrinks its cache when others need more."""


def large_reserve(total_bytes: int, drives_display: bool) -> int:
    """Where it cannot."""
    if not drives_display:
        return GIB // 2
    return 3 * GIB // 2 if total_bytes <= 16 * GIB else GIB
