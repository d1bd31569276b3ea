"""Speculative decoding: proposes draft tokens, so that one step can verify several."""
