"""The self-check's model: a Qwen3 MoE of two layers with random weights, the same on every PC.

Its matrices share few shapes and one type, because each other one is another kernel to compile.
"""

from pathlib import Path

import numpy as np

from greenroom.hub.synthetic import RandomTensor, Sizes, expert_tensors, family_keys, matrix, norm
from greenroom.weights.gguf_writer import TensorSource, write_gguf
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES

_SIZES = Sizes(vocab=128, context=256, layers=2, hidden=128, heads=2, kv_heads=1, width=128, experts=8)


def write_self_check_model(path: Path) -> Path:
    s, rng = _SIZES, np.random.default_rng(0)
    block = expert_tensors(s, output_gain=2) | {
        # So sharp that a last choice, which rounding may tip over, has next to no weight.
        "ffn_gate_inp.weight": matrix(s.experts, s.hidden, gain=4),
        **{f"attn_{part}.weight": matrix(s.hidden, s.hidden) for part in ("q", "output")},
        **{f"attn_{part}.weight": matrix(s.kv_heads * s.head_size, s.hidden) for part in "kv"},
        **{f"attn_{part}_norm.weight": norm(s.head_size) for part in "qk"},
        **{f"{part}_norm.weight": norm(s.hidden) for part in ("attn", "ffn")},
    }
    randoms = {
        "token_embd.weight": RandomTensor((s.vocab, s.hidden), 1.0, is_matrix=True),
        "output_norm.weight": norm(s.hidden),
        "output.weight": matrix(s.vocab, s.hidden),
        **{f"blk.{layer}.{name}": tensor for layer in range(s.layers) for name, tensor in block.items()},
    }
    tensors = []
    for name, tensor in randoms.items():
        kind = TYPES["Q8_0" if tensor.is_matrix else "F32"]
        tensors.append(TensorSource(name, kind, tensor.shape, [quantize(tensor.values(rng), kind)]))
    keys = family_keys("qwen3moe", s, {"expert_feed_forward_length": s.width})
    return write_gguf(path, keys | {"general.name": "Self-check"}, tensors)
