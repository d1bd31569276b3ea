"""The self-check's model: a Qwen3 MoE of two layers with random weights, the same on every PC.

Its matrices share few shapes and one type, because each other one is another kernel to compile.
"""

from pathlib import Path

import numpy as np

from greenroom.hub.synthetic import RandomTensor, Sizes, expert_tensors, matrix, norm
from greenroom.weights.gguf_writer import TensorSource, write_gguf
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES

_SIZES = Sizes(vocab=128, context=256, layers=2, hidden=128, heads=2, kv_heads=1, width=128, experts=8)


def write_self_check_model(path: Path) -> Path:
    s, rng = _SIZES, np.random.default_rng(0)
    keys = {
        "block_count": s.layers,
        "context_length": s.context,
        "embedding_length": s.hidden,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e4,
        "expert_count": s.experts,
        "expert_used_count": s.used,
        "expert_feed_forward_length": s.width,
    }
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
    metadata = {"general.architecture": "qwen3moe", "general.name": "Self-check"}
    return write_gguf(path, metadata | {f"qwen3moe.{key}": value for key, value in keys.items()}, tensors)
