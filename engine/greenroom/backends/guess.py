"""A draft layer's guess, for backends whose logits are in RAM."""

import numpy as np

from greenroom.backends.base import Floats, Guess


def guess_from(logits: Floats) -> Guess:
    if not np.isfinite(logits).all():
        return Guess(0, 0.0, lambda: logits)
    token = int(logits.argmax())
    return Guess(token, 1 / float(np.exp(logits - logits[token]).sum()), lambda: logits)
