"""The MTP layer's draft token, for backends whose logits are in RAM."""

import numpy as np

from greenroom.backends.base import DraftToken, Floats


def draft_token_from(logits: Floats) -> DraftToken:
    if not np.isfinite(logits).all():
        return DraftToken(0, 0.0, lambda: logits)
    token = int(logits.argmax())
    return DraftToken(token, 1 / float(np.exp(logits - logits[token]).sum()), lambda: logits)
