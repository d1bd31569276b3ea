"""A small qwen4exp with random weights: its header, its tensors' shapes and sizes, a tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.hub.convert_tokenizer import CONTROL, NORMAL

END_OF_TEXT, TURN_START, TURN_END = 257, 258, 259
FIRST_WORD = 260
"""Tokens 0 to 255 are the bytes, 256 is the one merge that a BPE must have, and the three above follow."""

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Sizes:
    vocab: int = 301
    context: int = 2048
    layers: int = 4
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    experts: int = 16
    used: int = 4
    width: int = 256
    shared_width: int = 256
    attention_interval: int = 4
    rope_dims: int = 16
    index_heads: int = 4
    index_size: int = 32
    index_budget: int = 32
    index_block: int = 4
    key_heads: int = 2
    value_heads: int = 8
    delta_size: int = 32
    streams: int = 4
    rank: int = 32
    ngram_heads: int = 4  # for bigrams, and as many for trigrams
    ngram_width: int = 32

    @property
    def ngram_head_rows(self) -> list[int]:
        return [211 + 2 * head for head in range(2 * self.ngram_heads)]

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0


@dataclass(frozen=True)
class RandomTensor:
    """A tensor of normally distributed values."""

    shape: tuple[int, ...]
    spread: float
    mean: float = 0.0
    is_matrix: bool = False  # so it may be quantised

    def values(self, rng: np.random.Generator) -> NDArray[np.float32]:
        return rng.standard_normal(self.shape, np.float32) * np.float32(self.spread) + np.float32(self.mean)


def matrix(*shape: int, gain: float = 1.0) -> RandomTensor:
    """Its outputs are about `gain` times as large as its inputs."""
    return RandomTensor(shape, gain / sqrt(shape[-1]), is_matrix=True)


def norm(size: int, mean: float = 1.0) -> RandomTensor:
    return RandomTensor((size,), 0.2 * mean, mean)


def byte_tokenizer(vocab: int, words: Sequence[str] = ()) -> dict[str, Any]:
    """`words` are the tokens from `FIRST_WORD` on, and numbers fill the rest. A model can say them, a prompt cannot."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    letters = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    texts = [*words, *(f" {token}" for token in range(FIRST_WORD + len(words), vocab))]
    tokens = [*letters, "Ġt", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens += ["".join(letters[byte] for byte in text.encode()) for text in texts]
    kinds = np.full(len(tokens), NORMAL, np.int32)
    kinds[END_OF_TEXT:FIRST_WORD] = CONTROL
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["Ġ t"],
        "tokenizer.ggml.bos_token_id": END_OF_TEXT,
        "tokenizer.ggml.eos_token_id": TURN_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def family_keys(family: str, s: Sizes, own: dict[str, Any]) -> dict[str, Any]:
    """Those that every family has, and its `own`."""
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
    }
    return {"general.architecture": family} | {f"{family}.{key}": value for key, value in (keys | own).items()}


def qwen4exp_keys(s: Sizes) -> dict[str, Any]:
    pairs = s.rope_dims // 2
    keys = {
        "full_attention_interval": s.attention_interval,
        "attention.indexer.head_count": s.index_heads,
        "attention.indexer.key_length": s.index_size,
        "attention.indexer.top_k": s.index_budget,
        "attention.compress_ratios": np.array([s.index_block * s.attends(n) for n in range(s.layers)], np.int32),
        "rope.dimension_count": s.rope_dims,
        "rope.dimension_sections": np.array([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0], np.int32),
        "expert_feed_forward_length": s.width,
        "expert_shared_feed_forward_length": s.shared_width,
        "ssm.conv_kernel": 4,
        "ssm.state_size": s.delta_size,
        "ssm.group_count": s.key_heads,
        "ssm.time_step_rank": s.value_heads,
        "ssm.inner_size": s.value_heads * s.delta_size,
        "hyper_connection.count": s.streams,
        "hyper_connection.low_rank": s.rank,
        "embedding_length_per_layer_input": s.ngram_width,
        "ple.layers": np.array([1], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": s.ngram_heads,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": END_OF_TEXT,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_vocab_sizes": np.array(s.ngram_head_rows, np.uint64),
        "ple.head_offsets": np.cumsum([0, *s.ngram_head_rows[:-1]], dtype=np.uint64),
    }
    return family_keys("qwen4exp", s, keys)


def qwen4exp_tensors(s: Sizes, output_gain: float) -> dict[str, RandomTensor]:
    """Embeddings have an rms of 1, and each block adds about half of `output_gain` to the streams."""
    wide, joined = s.streams * s.hidden, 2 * s.ngram_heads * s.ngram_width
    tensors = {
        "token_embd.weight": RandomTensor((s.vocab, s.hidden), 1.0, is_matrix=True),
        "output.weight": matrix(s.vocab, s.hidden, gain=1.5),
        **_mixer(s, "output_hc"),
        "per_layer_token_embd.weight": RandomTensor((sum(s.ngram_head_rows), s.ngram_width), 1.0, is_matrix=True),
        "blk.1.ple_key.weight": matrix(wide, joined),
        "blk.1.ple_value.weight": matrix(s.hidden, joined, gain=output_gain),
        **{f"blk.1.ple_norm_{part}.weight": norm(wide) for part in ("key", "query", "conv")},
        "blk.1.ple_conv1d.weight": RandomTensor((wide, 4), 0.4 * output_gain),
    }
    for layer in range(s.layers):
        block = _attention(s, output_gain) if s.attends(layer) else _delta_net(s, output_gain)
        for prefix in "hc_attn", "hc_ffn":
            block |= _mixer(s, prefix) | {f"{prefix}_inject.weight": matrix(s.streams, wide, gain=2)}
        block |= expert_tensors(s, output_gain) | {
            "ffn_gate_inp_shexp.weight": matrix(s.hidden),
            "ffn_gate_shexp.weight": matrix(s.shared_width, s.hidden),
            "ffn_up_shexp.weight": matrix(s.shared_width, s.hidden),
            "ffn_down_shexp.weight": matrix(s.hidden, s.shared_width, gain=output_gain),
        }
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    return tensors


def expert_tensors(s: Sizes, output_gain: float) -> dict[str, RandomTensor]:
    return {
        "ffn_gate_inp.weight": matrix(s.experts, s.hidden, gain=3),
        "ffn_gate_exps.weight": matrix(s.experts, s.width, s.hidden),
        "ffn_up_exps.weight": matrix(s.experts, s.width, s.hidden),
        "ffn_down_exps.weight": matrix(s.experts, s.hidden, s.width, gain=output_gain),
    }


def _mixer(s: Sizes, prefix: str) -> dict[str, RandomTensor]:
    wide = s.streams * s.hidden
    return {
        f"{prefix}_norm.weight": norm(wide, 2.0),  # the mixer's sigmoid halves it again
        f"{prefix}_down.weight": matrix(s.rank, wide, gain=2),
        f"{prefix}_up.weight": matrix(wide, s.rank, gain=2),
    }


def _attention(s: Sizes, output_gain: float) -> dict[str, RandomTensor]:
    return {
        "attn_q.weight": matrix(2 * s.heads * s.head_size, s.hidden),
        "attn_k.weight": matrix(s.kv_heads * s.head_size, s.hidden),
        "attn_v.weight": matrix(s.kv_heads * s.head_size, s.hidden),
        "attn_output.weight": matrix(s.hidden, s.heads * s.head_size, gain=3 * output_gain),
        "attn_q_norm.weight": norm(s.head_size),
        "attn_k_norm.weight": norm(s.head_size),
        "indexer.q_proj.weight": matrix(s.index_heads * s.index_size, s.hidden),
        "indexer.k_proj.weight": matrix(s.index_size, s.hidden),
        "indexer.q_norm.weight": norm(s.index_size),
        "indexer.k_norm.weight": norm(s.index_size),
    }


def _delta_net(s: Sizes, output_gain: float) -> dict[str, RandomTensor]:
    channels, inner = (2 * s.key_heads + s.value_heads) * s.delta_size, s.value_heads * s.delta_size
    return {
        "attn_qkv.weight": matrix(channels, s.hidden),
        "attn_gate.weight": matrix(inner, s.hidden),
        "ssm_alpha.weight": matrix(s.value_heads, s.hidden),
        "ssm_beta.weight": matrix(s.value_heads, s.hidden),
        "ssm_conv1d.weight": RandomTensor((channels, 4), 0.5),
        "ssm_a": RandomTensor((s.value_heads,), 0.03, -0.2),
        "ssm_dt.bias": RandomTensor((s.value_heads,), 1.0),
        "ssm_norm.weight": norm(s.delta_size),
        "ssm_out.weight": matrix(s.hidden, inner, gain=output_gain),
    }
