"""The stand-in for Qwen3.8-Flash-Next, and a draft (MTP) layer for it.

The layer's acceptance is constructed. Token n has two TWINS, whose embeddings are nearly its own, and whose head rows
begin like that of n + 1. The MTP layer hands on the embedding, and its head reads that beginning and so few more
dimensions that chance lifts a twin above n + 1 now and then. So a wrong draft token is a near miss, which
wants many of the experts of the row before it. mtp_acceptance.py holds this to the published figures.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import copysign, prod, sqrt
from statistics import NormalDist

import numpy as np

from greenroom.weights.gguf_writer import TensorSource
from greenroom.weights.types import TYPES

from .walk import CONSTANT, DRIFTS, NEXT_TOKEN, WALK, drift, in_chunks

HIDDEN, WIDTH, VOCAB, STREAMS = 2560, 640, 248_320, 4
LAYER_COUNTS, EXPERTS = range(4, 49, 4), 512
TWINS = np.arange(WALK.stop, 98_304)  # of n: n + len(WALK) and n + 2 len(WALK). A draft head may score no higher ids
SHARED = 512  # the first dimensions of a twin's head row: enough to rule out all other tokens
MATCH = sqrt(NEXT_TOKEN * 0.75)  # an embedding holds the signs of the next head row, and signs are 75% of a row
NGRAM_ROWS = [100_003 + 2 * head for head in range(16)]  # the real table has 20 M rows a head
SPECIAL = {248_044: "<|endoftext|>", 248_045: "<|im_start|>", 248_046: "<|im_end|>", 248_056: "<|image_pad|>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The rms of a random block whose scale is 1
UNITS = {
    "Q8_0": 73.9, "Q2_0": 1.22, "Q4_0": 4.64, "IQ4_NL": 67.5, "Q4_K": 4.61, "Q5_K": 9.23,
    "IQ2_XXS": 53.1, "IQ2_XS": 55.9, "IQ2_S": 56.3, "IQ3_XXS": 142.3, "IQ3_S": 139.9,
}  # fmt: skip
# Types of gate/up and of down, by layer. The first two have the counts of ISTA's files.
MIXES = {
    "Q2_0": (["Q2_0"] * 48, ["Q2_0"] * 48),
    "IQ3_XXS": (
        ["IQ3_S"] * 13 + ["IQ2_S"] * 10 + ["IQ2_XS"] * 10 + ["IQ2_XXS"] * 9 + ["IQ3_XXS"] * 6,
        ["Q2_0"] * 30 + ["IQ4_NL"] * 18,
    ),
    "Q4_0": (["Q4_0"] * 48, ["Q4_0"] * 48),
}
rng = np.random.default_rng(0)


def as_bytes(array: np.ndarray, blocks: int) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8).reshape(blocks, -1)


def random_blocks(kind: str, count: int, rms: float) -> np.ndarray:
    """Valid blocks whose values have mean zero and about this rms."""
    size = TYPES[kind].block_bytes
    if TYPES[kind].is_float:
        return as_bytes(rng.standard_normal(count, np.float32) * np.float32(rms), count)[:, -size:].copy()
    words = rng.integers(2**32, size=-(-count * size // 4), dtype=np.uint32)
    blocks, draws = words.view(np.uint8)[: count * size].reshape(count, size), rng.random(count, np.float32)
    scale = np.array([-rms, rms]) / UNITS[kind]
    heads = as_bytes(scale.astype(np.float16), 2)
    if kind in ("Q4_K", "Q5_K"):  # every sub-block scale and minimum is 1
        minimum = as_bytes((scale * (7.5 if kind == "Q4_K" else 15.5)).astype(np.float16), 2)
        heads = np.hstack([heads, minimum, np.uint8([[1] * 8 + [0x11] * 4] * 2)])

    def set_scales(rows: slice) -> None:
        blocks[rows, : heads.shape[1]] = heads.take(draws[rows] < 0.5, 0)

    in_chunks(set_scales, count, 2**17)
    return blocks


@cache
def pool(kind: str, count: int, rms: float) -> np.ndarray:
    return random_blocks(kind, count + 2**18, rms)


def start_afresh(seed: int) -> None:
    rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    pool.cache_clear()


def head_signs(blocks: np.ndarray) -> np.ndarray:
    """The sign of each value in Q5_K rows from random_blocks."""
    high = blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1
    positive = (blocks[:, 1] < 128)[:, None, None]
    return np.where(high == positive, np.float32(1), np.float32(-1)).reshape(-1, HIDDEN)


def q8_blocks(rows: np.ndarray) -> np.ndarray:
    blocks = np.empty((len(rows), rows.shape[1] // 32, 34), np.int8)
    blocks[..., :2] = np.float16([1 / 32]).view(np.int8)
    codes = rows * 32
    blocks[..., 2:] = np.rint(codes, out=codes).clip(-127, 127, out=codes).reshape(len(rows), -1, 32)
    return blocks


def embeddings(head: np.ndarray) -> list[np.ndarray]:
    """Runs of Q8_0 rows: a constant part, a slow and a fast drift, and the next token's head row."""
    constant, shape = sqrt(CONSTANT) * rng.standard_normal(HIDDEN, np.float32), (len(WALK), HIDDEN)
    with ThreadPoolExecutor() as workers:
        slow, fast = [workers.submit(drift, rng.standard_normal(shape, np.float32), memory) for memory, _ in DRIFTS]
    # The dimensions that decide a draft token are drawn afresh for a twin, or one wrong token would repeat for ever.
    fresh = sqrt(0.77) * np.random.default_rng(2).standard_normal((2, len(WALK), 32), np.float32)
    walk, *twins = tables = np.empty((3, len(WALK), HIDDEN // 32, 34), np.int8)

    def fill(rows: slice) -> None:
        following = WALK.start + np.arange(rows.start + 1, rows.stop + 1) % len(WALK)
        values = sqrt(NEXT_TOKEN) * head_signs(head[following].reshape(-1, 176))
        topic = sqrt(DRIFTS[0][1]) * slow.result()[rows] + sqrt(DRIFTS[1][1]) * fast.result()[rows]
        tables[:, rows] = q8_blocks(values + constant + topic)
        for table, noise in zip(twins, fresh, strict=True):
            table[rows, SHARED // 32] = q8_blocks(values[:, SHARED : SHARED + 32] + noise[rows])[:, 0]

    in_chunks(fill, len(WALK))
    second = len(TWINS) - len(WALK)
    rest = [walk[: VOCAB - start] for start in range(WALK.start + 3 * len(WALK), VOCAB, len(WALK))]
    return [walk[-WALK.start :], walk, twins[0], twins[1][:second], walk[second:], *rest]


class Tensors(dict):
    """name -> (type, shape in GGUF order, bytes or a list of them)"""

    def sources(self) -> list[TensorSource]:
        return [
            TensorSource(name, TYPES[kind], shape[::-1], data if isinstance(data, list) else [data])
            for name, (kind, shape, data) in self.items()
        ]

    def matrix(self, name: str, kind: str, shape: tuple[int, ...], gain: float = 1.0) -> None:
        count = prod(shape) // TYPES[kind].block_values
        start = int(rng.integers(2**18))
        self[f"{name}.weight"] = kind, shape, pool(kind, count, gain / sqrt(shape[0]))[start : start + count]

    def vector(self, name: str, size: int, mean: float = 1.0, spread: float = 0.05) -> None:
        self[name] = "F32", (size,), (mean * (1 + spread * rng.standard_normal(size))).astype(np.float32)

    def mixer(self, prefix: str, down: str = "BF16", up: str = "BF16") -> None:
        # Norms that differ by layer keep a one-layer router look-ahead from being always right.
        norm = np.tile(2 * (1 + 0.15 * rng.standard_normal(HIDDEN)), STREAMS).astype(np.float32)
        self[f"{prefix}_norm.weight"] = "F32", (STREAMS * HIDDEN,), norm
        self.matrix(f"{prefix}_down", down, (STREAMS * HIDDEN, 320))
        self.matrix(f"{prefix}_up", up, (320, STREAMS * HIDDEN), 0.3)

    def attention(self, b: str) -> None:
        for name, rows in ("attn_q", 12288), ("attn_k", 512), ("attn_v", 512):
            self.matrix(b + name, "Q4_K", (HIDDEN, rows))
        self.matrix(b + "attn_output", "Q4_K", (6144, HIDDEN), 0.05)
        self.matrix(b + "indexer.q_proj", "BF16", (HIDDEN, 512))
        self.matrix(b + "indexer.k_proj", "BF16", (HIDDEN, 128))
        for name, size in ("attn_q", 256), ("attn_k", 256), ("indexer.q", 128), ("indexer.k", 128):
            self.vector(f"{b}{name}_norm.weight", size)

    def delta_net(self, b: str) -> None:
        self.matrix(b + "attn_qkv", "Q4_K", (HIDDEN, 10240))
        self.matrix(b + "attn_gate", "Q4_K", (HIDDEN, 6144))
        self.matrix(b + "ssm_alpha", "BF16", (HIDDEN, 48))
        self.matrix(b + "ssm_beta", "BF16", (HIDDEN, 48))
        self.matrix(b + "ssm_conv1d", "F32", (4, 10240))
        self.matrix(b + "ssm_out", "Q4_K", (6144, HIDDEN), 0.03)
        self.vector(b + "ssm_a", 48, -0.1, 0.2)
        self.vector(b + "ssm_dt.bias", 48)
        self.vector(b + "ssm_norm.weight", 128)

    def ngram(self, b: str) -> None:
        self.matrix("per_layer_token_embd", "IQ4_NL", (160, -(-sum(NGRAM_ROWS) // 128) * 128), sqrt(160))
        self.matrix(b + "ple_key", "BF16", (HIDDEN, STREAMS * HIDDEN))
        self.matrix(b + "ple_value", "BF16", (HIDDEN, HIDDEN), 0.03)
        self.matrix(b + "ple_conv1d", "F32", (4, STREAMS * HIDDEN), 0.03)
        for name in "key", "query", "conv":
            self.vector(f"{b}ple_norm_{name}.weight", STREAMS * HIDDEN)

    def experts(self, b: str, count: int, up: str, down: str) -> None:
        self.matrix(b + "ffn_gate_inp", "BF16", (HIDDEN, count))
        self.matrix(b + "ffn_gate_inp_shexp", "F32", (HIDDEN,))
        for name in "gate", "up":
            self.matrix(f"{b}ffn_{name}_exps", up, (HIDDEN, WIDTH, count))
            self.matrix(f"{b}ffn_{name}_shexp", "Q4_K", (HIDDEN, WIDTH))
        self.matrix(b + "ffn_down_exps", down, (WIDTH, HIDDEN, count), 0.1)
        self.matrix(b + "ffn_down_shexp", "IQ4_NL", (WIDTH, HIDDEN), 0.04)


class DraftTensors(Tensors):
    """A stack is a list of experts from one small pool, which is much quicker to make."""

    def matrix(self, name: str, kind: str, shape: tuple[int, ...], gain: float = 1.0) -> None:
        parts = []
        for _ in range(prod(shape[2:])):
            super().matrix(name, kind, shape[:2], gain)
            parts.append(self[f"{name}.weight"][2])
        self[f"{name}.weight"] = kind, shape, parts


def tensors(mix: str, layers: int, experts: int) -> Tensors:
    start_afresh(0)
    t = Tensors()
    head = random_blocks("Q5_K", VOCAB * HIDDEN // 256, 1 / sqrt(HIDDEN)).reshape(VOCAB, -1, 176)
    head[TWINS, : SHARED // 256] = head[WALK.start + (TWINS + 1 - WALK.start) % len(WALK), : SHARED // 256]
    t["output.weight"] = "Q5_K", (HIDDEN, VOCAB), head
    t["token_embd.weight"] = "Q8_0", (HIDDEN, VOCAB), embeddings(head)
    t.mixer("output_hc")
    t.ngram("blk.1.")
    for layer in range(layers):
        b = f"blk.{layer}."
        for part in "hc_attn", "hc_ffn":
            t.mixer(b + part)
            t.matrix(f"{b}{part}_inject", "BF16", (STREAMS * HIDDEN, STREAMS))
        (t.attention if layer % 4 == 3 else t.delta_net)(b)
        t.experts(b, experts, *(kinds[layer * 7 % 48] for kinds in MIXES[mix]))
    return t


def draft_head_norm(acceptance: float) -> np.ndarray:
    """Reads the SHARED dimensions, and as many more as single out the next token from two twins this often.

    In units of a twin's spread, the better twin is near 0.56, and the right token at MATCH times the root of those
    dimensions. At a weight of MATCH a logit is a log-likelihood, so the probabilities are about calibrated.
    """
    if not acceptance:
        return np.full(HIDDEN, -2, np.float32)  # makes the right token the least likely
    right = 0.56 + 1.23 * NormalDist().inv_cdf(min(acceptance, 1 - 1e-12))
    norm, weight = np.zeros(HIDDEN, np.float32), 2 * MATCH * sqrt(HIDDEN)  # the gates halve it
    norm[:SHARED] = weight
    norm[SHARED : SHARED + max(round((right / MATCH) ** 2), 1)] = copysign(weight, right)
    return norm


def passing_join() -> np.ndarray:
    """Q4_K rows of eh_proj: the embedding as it is, and a little of the state."""
    blocks = random_blocks("Q4_K", HIDDEN * 2 * HIDDEN // 256, 0.05 / sqrt(HIDDEN)).reshape(HIDDEN, -1, 144)
    blocks[:, : HIDDEN // 256, :4] = as_bytes(np.float16([1 / 15, 0]), 1)
    blocks[:, : HIDDEN // 256, 16:] = 0
    row = np.arange(HIDDEN)
    blocks[row, row // 256, 16 + row % 256 // 64 * 32 + row % 32] = np.where(row % 64 < 32, 0x0F, 0xF0)
    return blocks


def draft_tensors(layers: int, experts: int, acceptance: float) -> Tensors:
    start_afresh(1)  # the same file with or without the model
    t, b = DraftTensors(), f"blk.{layers}."
    for part in "hc_attn", "hc_ffn":
        t.mixer(b + part, "Q4_K", "Q8_0")
        t.matrix(f"{b}{part}_inject", "Q8_0", (STREAMS * HIDDEN, STREAMS))
    t.attention(b)
    t.experts(b, experts, "Q4_K", "Q8_0")
    t[b + "nextn.eh_proj.weight"] = "Q4_K", (2 * HIDDEN, HIDDEN), passing_join()
    t.vector(b + "nextn.enorm.weight", HIDDEN)
    t.vector(b + "nextn.hnorm.weight", STREAMS * HIDDEN)
    t[b + "nextn.hc_head_norm.weight"] = "F32", (STREAMS * HIDDEN,), np.tile(draft_head_norm(acceptance), STREAMS)
    t.matrix(b + "nextn.hc_head_down", "Q4_K", (STREAMS * HIDDEN, 320), 0.1)
    t.matrix(b + "nextn.hc_head_up", "Q8_0", (320, STREAMS * HIDDEN), 0.3)
    return t


def draft_metadata(mix: str, layers: int, experts: int) -> dict[str, object]:
    return metadata(mix, layers, experts) | {
        "general.name": "Flash-Next stand-in draft",
        "qwen4exp.block_count": layers + 1,
        "qwen4exp.nextn_predict_layers": 1,
        "qwen4exp.nextn_shared_target_tensors": True,
        "qwen4exp.attention.compress_ratios": np.int32([0, 0, 0, 4] * (layers // 4) + [0]),
    }


def metadata(mix: str, layers: int, experts: int) -> dict[str, object]:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(c) for c in (*printable, *range(256, 324))] + ["Ġt"]
    tokens += [SPECIAL.get(n, f"Ġ{n}") for n in range(len(tokens), VOCAB)]
    model = {
        "block_count": layers, "context_length": 262_144, "embedding_length": HIDDEN,
        "attention.head_count": 24, "attention.head_count_kv": 2,
        "attention.key_length": 256, "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6, "full_attention_interval": 4,
        "attention.indexer.head_count": 4, "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048, "attention.compress_ratios": np.int32([0, 0, 0, 4] * 12)[:layers],
        "rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": np.int32([11, 11, 10, 0]),
        "expert_count": experts, "expert_used_count": 10,
        "expert_feed_forward_length": WIDTH, "expert_shared_feed_forward_length": WIDTH,
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16,
        "ssm.time_step_rank": 48, "ssm.inner_size": 6144,
        "hyper_connection.count": STREAMS, "hyper_connection.low_rank": 320,
        "embedding_length_per_layer_input": 160, "ple.layers": np.int32([1]), "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8, "ple.conv_kernel": 4, "ple.eos_token_id": 248_044,
        "ple.layer_multipliers": np.uint64([23703573157769, 20109073645365, 8052911324071]),
        "ple.head_vocab_sizes": np.uint64(NGRAM_ROWS), "ple.head_offsets": np.uint64(np.cumsum([0, *NGRAM_ROWS[:-1]])),
    }  # fmt: skip
    return {
        "general.architecture": "qwen4exp",
        "general.name": f"Flash-Next stand-in {mix}",
        **{f"qwen4exp.{key}": value for key, value in model.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.int32([3 if n in SPECIAL else 1 for n in range(VOCAB)]),
        "tokenizer.ggml.merges": ["Ġ t"],
        "tokenizer.ggml.bos_token_id": 248_044,
        "tokenizer.ggml.eos_token_id": 248_046,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": TEMPLATE,
    }
