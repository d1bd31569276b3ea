"""The published models besides Flash-Next: their sizes, patterns of layers and tensor types.

The keys and tensors of each kind of layer are those of the tests' small models, at the real widths.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from greenroom.hub.synthetic import RandomTensor, Sizes, byte_tokenizer, matrix
from tests.support.tiny import PUBLISHED_SIZES, recipe

Keys, Randoms = dict[str, object], dict[str, RandomTensor]
_LAYER_KINDS = 5  # layers of the small model, which is a length that no array but those by layer has


def q4_k_m(name: str, layer: int, layers: int) -> str:
    """llama.cpp's mix: Q6_K for the head, and for value and down matrices at both ends and in every third layer."""
    eighth = layers // 8
    favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if name == "output" or (favoured and re.match(r"attn_(v|qkv)$|ffn_down", name)) else "Q4_K"


def _qwen_3_6(name: str, layer: int, layers: int) -> str:
    if name == "output" or (name == "ffn_down_exps" and layer in (34, 38, 39)):
        return "Q6_K"
    if name in ("ssm_alpha", "ssm_beta"):
        return "F32"
    return {"ffn_down_exps": "Q5_K", "ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K"}.get(name, "Q8_0")


def _gpt_oss(name: str, layer: int, layers: int) -> str:
    return "MXFP4" if name.endswith("_exps") else "Q8_0"


def _glm(name: str, layer: int, layers: int) -> str:
    if re.match(r"hc_|indexer|ssm_|attn_(kv_a|[kv]_b)", name):
        return "BF16"
    return "Q8_0" if name.startswith("attn_q_") else q4_k_m(name, layer, layers)


def _inkling(name: str, layer: int, layers: int) -> str:
    return "BF16" if name.startswith("loop_") else q4_k_m(name, layer, layers)


def _fuse_gate_and_up(randoms: Randoms, s: Sizes) -> None:
    for layer in range(s.layers):
        del randoms[f"blk.{layer}.ffn_gate_exps.weight"], randoms[f"blk.{layer}.ffn_up_exps.weight"]
        randoms[f"blk.{layer}.ffn_gate_up_exps.weight"] = matrix(s.experts, 2 * s.width, s.hidden)


def _two_wide_heads(keys: Keys, randoms: Randoms, s: Sizes) -> None:
    _fuse_gate_and_up(randoms, s)
    keys["attention.head_count_kv"] = np.maximum(keys["attention.head_count_kv"], 2)
    for layer in np.flatnonzero(~keys["attention.sliding_window_pattern"]):
        randoms[f"blk.{layer}.attn_k.weight"] = matrix(2 * keys["attention.key_length"], s.hidden)


def _wide_leading_layers(keys: Keys, randoms: Randoms, s: Sizes) -> None:
    width = keys["feed_forward_length"]
    for layer in range(keys["leading_dense_block_count"]):
        randoms |= {f"blk.{layer}.ffn_{part}.weight": matrix(width, s.hidden) for part in ("gate", "up")}
        randoms[f"blk.{layer}.ffn_down.weight"] = matrix(s.hidden, width)


def _loop_in_the_middle(keys: Keys, randoms: Randoms, s: Sizes) -> None:
    _fuse_gate_and_up(randoms, s)
    keys |= {"loop.start": 6, "loop.end": max(s.layers - 6, 12)}
    del randoms["blk.0.attn_res_query.weight"]
    for name in ("token_embd.weight", "output.weight"):
        randoms[name] = matrix(keys["vocab_size"], s.hidden)
    for layer in range(s.layers):
        b, rank = f"blk.{layer}.", keys["loop.gate_rank"]
        for name in [name for name in randoms if name.startswith(b + "loop_")]:
            if not keys["loop.start"] <= layer < keys["loop.end"]:
                del randoms[name]
            elif "_ctrl_" in name:
                randoms[name] = matrix(rank, 2 * s.hidden) if "_down" in name else matrix(s.hidden, rank)
        randoms[b + "attn_rel_bias.weight"] = RandomTensor((keys["attention.relative_extent"], 16), 0.25)


@dataclass(frozen=True)
class Family:
    title: str
    recipe: str
    sizes: Sizes
    keys: Keys = field(default_factory=dict)  # that differ from the small model's
    types: Callable[[str, int, int], str] = q4_k_m  # of a matrix, by its name in its layer, that layer and their count
    kind: Callable[[int, int], int] = lambda layer, layers: 0  # the small model's layer that this one is like
    adjust: Callable[[Keys, Randoms, Sizes], None] = lambda keys, randoms, sizes: None
    period: int = 1  # of its kinds of layer
    least: int = 0  # layers, if more than one period
    cut: int = 0  # the layers that it has unless asked for more
    locality: float = 1.0  # multiplies the constant and the drifting shares of Flash-Next's embeddings

    @property
    def description(self) -> str:
        return self.title + (f", cut to {self.cut} of {self.sizes.layers} layers" if self.cut else "")

    @property
    def layer_counts(self) -> list[int]:
        return [*range(self.least or self.period, self.sizes.layers, self.period), self.sizes.layers]

    def header(self, layers: int | None = None, experts: int | None = None) -> tuple[Keys, Randoms]:
        s = replace(self.sizes, layers=layers or self.cut or self.sizes.layers, experts=experts or self.sizes.experts)
        small_keys, small = recipe(self.recipe, replace(s, layers=_LAYER_KINDS))
        architecture, kinds = small_keys.pop("general.architecture"), [self.kind(n, s.layers) for n in range(s.layers)]
        keys = {
            key.removeprefix(f"{architecture}."): value[kinds] if np.shape(value) == (_LAYER_KINDS,) else value
            for key, value in small_keys.items()
        }
        keys |= {"block_count": s.layers} | self.keys
        randoms = {name: tensor for name, tensor in small.items() if not name.startswith("blk.")}
        for layer, kind in enumerate(kinds):
            own = {name: tensor for name, tensor in small.items() if name.startswith(f"blk.{kind}.")}
            randoms |= {f"blk.{layer}.{name.split('.', 2)[2]}": tensor for name, tensor in own.items()}
        self.adjust(keys, randoms, s)
        general = {"general.architecture": architecture, "general.name": f"{self.title} stand-in"}
        return general | {f"{architecture}.{k}": v for k, v in keys.items()} | byte_tokenizer(s.vocab), randoms


def _sizes(family: str, **more: int) -> Sizes:
    return Sizes(**PUBLISHED_SIZES.get(family, {}) | more)


_HYBRID = {"keys": {"rope.freq_base": 1e7}, "kind": lambda layer, layers: layer % 4, "period": 4}
_YARN = {"rope.freq_base": 150_000.0, "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
_GPT_OSS = Family(
    "gpt-oss-20b MXFP4", "gpt-oss", _sizes("gpt-oss", layers=24, experts=32, vocab=201_088, context=131_072),
    _YARN | {"attention.sliding_window": 128}, _gpt_oss, period=2, locality=0.93,
)  # fmt: skip
FAMILIES = {
    "qwen3-30b": Family(
        "Qwen3-30B-A3B Q4_K_M", "qwen3moe", _sizes("qwen3moe", layers=48, experts=128, vocab=151_936, context=40_960),
        {"rope.freq_base": 1e6}, locality=1.08,
    ),
    "qwen3.6-35b": Family(
        "Qwen3.6-35B-A3B UD-Q4_K_M", "qwen35moe",
        _sizes("qwen35moe", layers=40, experts=256, vocab=248_320, context=262_144, attention_interval=4),
        types=_qwen_3_6, locality=1.04, **_HYBRID,
    ),
    "qwen3-next-80b": Family(
        "Qwen3-Next-80B-A3B Q4_K_M", "qwen3next",
        _sizes("qwen35moe", layers=48, experts=512, used=10, vocab=151_936, context=262_144, attention_interval=4),
        cut=44, **_HYBRID,
    ),
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": replace(
        _GPT_OSS, title="gpt-oss-120b MXFP4", sizes=replace(_GPT_OSS.sizes, layers=36, experts=128), cut=24
    ),
    "gemma4-26b": Family(
        "Gemma 4 26B-A4B QAT Q4_0", "gemma4 MoE",
        _sizes("gemma4 MoE", layers=30, experts=128, used=8, vocab=262_144, context=262_144),
        {"attention.sliding_window": 1024, "final_logit_softcapping": 30.0}
        | {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
        lambda name, layer, layers: "Q4_0", lambda layer, layers: int(layer % 6 == 5), _two_wide_heads, period=6,
    ),
    "glm-5.3-flash": Family(
        "GLM-5.3-Flash Q4_K_M", "glm5-next",
        _sizes("glm5-next", layers=45, experts=288, vocab=154_880, context=1_048_576, index_budget=2048),
        {"leading_dense_block_count": 3},
        _glm, lambda layer, layers: 0 if layer < 3 else 1 if layer % 4 == 3 else 2, period=4, cut=12,
    ),
    "inkling2-mini": Family(
        "Inkling-2-Mini Q4_K_M", "inkling2_loop",
        _sizes("inkling2_loop", layers=24, experts=128, vocab=200_058, context=1_048_576),
        {"vocab_size": 201_024, "attn_res.block_size": 6, "loop.gate_rank": 64, "attention.sliding_window": 1024}
        | {"attention.relative_extent": 1024, "attention.log_scale_floor": 8192}
        | {"attention.qk_clip": 512**0.5, "attention.relative_clip": 8.0},
        _inkling, lambda layer, layers: 2 + (layer % 6 == 5), _loop_in_the_middle, period=6, least=12,
    ),
    "flint": Family(
        "Flint 40B-A2.5B Q4_K_M", "flint",
        _sizes("flint", layers=49, experts=256, used=6, vocab=150_144, context=262_144),
        {"leading_dense_block_count": 2, "feed_forward_length": 6144, "attention.sliding_window": 513},
        kind=lambda layer, layers: 0 if layer < 2 else 2 if layer % 4 == 1 or layer == layers - 1 else 1,
        adjust=_wide_leading_layers, period=4, least=5,
    ),
    "granite": Family(
        "Granite 3.1 1B-A400M Q4_K_M", "granitemoe",
        Sizes(layers=24, hidden=1024, heads=16, kv_heads=8, experts=32, used=8, width=512,
              vocab=49_155, context=131_072),
        {"rope.freq_base": 1.5e6, "attention.scale": 1 / 64}
        | {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0}, locality=0.72,
    ),
    "qwen3-8b": Family(
        "Qwen3-8B Q4_K_M, dense", "qwen3", _sizes("llama", layers=36, width=12_288, vocab=151_936, context=40_960),
        {"rope.freq_base": 1e6},
    ),
}  # fmt: skip
