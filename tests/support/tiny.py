"""Small random models of every family, in any tensor type. Needs neither torch nor transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod, sqrt
from pathlib import Path

import numpy as np

from greenroom.hub import synthetic
from greenroom.hub.synthetic import RandomTensor, Sizes, family_keys, matrix, norm
from greenroom.weights.dequantize import dequantize_tensor
from greenroom.weights.gguf import GgufFile
from greenroom.weights.gguf_writer import TensorSource, encode_header, write_gguf
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES
from tests.support.blocks import random_blocks

FAMILIES = ("qwen4exp", "granitemoe", "qwen35moe", "qwen3moe", "gpt-oss")
LAYER_INPUT = 32
DENSE_FAMILIES = ("llama", "qwen3", "qwen35", "gemma3", "gemma4", "gemma4 E")
OTHER_MOE_FAMILIES = ("qwen3next", "gemma4 MoE", "flint", "inkling2_loop", "glm5-next")
MTP_FAMILIES = ("qwen4exp", "qwen35moe")
GLM_HEADS = {"heads": 64, "head_size": 512, "delta_size": 128, "index_heads": 32, "index_size": 128, "used": 8}
PUBLISHED_SIZES = {
    "qwen35moe": {"hidden": 2048, "heads": 16, "head_size": 256, "rope_dims": 64, "width": 512, "shared_width": 512}
    | {"key_heads": 16, "value_heads": 32, "delta_size": 128, "used": 8, "attention_interval": 2},
    "qwen3moe": {"hidden": 2048, "heads": 32, "kv_heads": 4, "head_size": 128, "width": 768, "used": 8},
    "gpt-oss": {"hidden": 2880, "heads": 64, "kv_heads": 8, "width": 2880, "experts": 8},
    "llama": {"hidden": 4096, "heads": 32, "kv_heads": 8, "head_size": 128, "width": 14336},
    "inkling2_loop": {
        "hidden": 2304,
        "heads": 24,
        "kv_heads": 8,
        "head_size": 128,
        "width": 1152,
        "layers": 4,
        "used": 8,
    },
    "gemma4 E": {"hidden": 1536, "heads": 8, "kv_heads": 1, "head_size": 256, "width": 6144, "layers": 4},
    "gemma4 MoE": {"hidden": 2816, "heads": 16, "kv_heads": 8, "head_size": 256, "width": 704, "shared_width": 2112},
    "glm5-next": GLM_HEADS | {"hidden": 4096, "rank": 1536, "width": 2048, "shared_width": 12288},
    "flint": {"hidden": 2048, "heads": 32, "kv_heads": 4, "head_size": 128, "width": 512, "shared_width": 1024},
}
"""The real models' widths and heads, with few experts."""
WINDOW = 18
"""gpt-oss's sliding window: a tile of keys, and part of another."""


def write_tiny(path, family, types="Q8_0", seed=0, mtp=False, **sizes) -> Path:
    """`family` is an architecture's name, and `sizes` override the fields of `synthetic.Sizes`.

    `types` is one type's name, for every matrix whose rows can take it; the others are Q8_0. Or it maps the ends of
    tensor names, with or without ".weight", to types, as in {"ffn_down_exps": "Q2_0", "": "Q4_K"}: the longest match
    wins, and the rest is Q8_0. Norms, biases and convolutions are F32 unless a mapping names them.

    With `mtp`, one of MTP_FAMILIES has an MTP layer after its own, which stay as they are.
    """
    s = Sizes(**sizes)
    keys, randoms = recipe(family, s)
    if mtp:
        keys, layer = _mtp_layer(family, s)
        randoms |= layer
    return _write(path, family, s, keys, randoms, types, seed)


def write_tiny_mtp(path, types="Q8_0", seed=0, **sizes) -> Path:
    """A "shared" MTP file for the qwen4exp of these sizes. It is random, so nearly all its draft tokens are wrong."""
    s = Sizes(**sizes)
    keys, randoms = _mtp_layer("qwen4exp", s)
    return _write(
        path, "qwen4exp", s, keys | {"qwen4exp.nextn_shared_target_tensors": True}, randoms, types, seed, 10**6
    )


def write_tiny_assistant(path, types="F32", **sizes) -> Path:
    """For the gemma4 of these sizes."""
    s = Sizes(**sizes)
    own = assistant_sizes(s)
    randoms = {name: tensor for name, tensor in _gemma4(own)[1].items() if not re.search("attn_[kv]", name)}
    randoms["nextn.pre_projection.weight"] = matrix(own.hidden, 2 * s.hidden)
    randoms["nextn.post_projection.weight"] = matrix(s.hidden, own.hidden)
    return _write(path, "gemma4-assistant", s, assistant_keys(s), randoms, types, 1)


def assistant_sizes(s):
    """Narrower than its model, and with other heads."""
    return replace(s, hidden=64, width=96, layers=2, heads=2 * s.heads)


def assistant_keys(s):
    keys = {key.replace("gemma4", "gemma4-assistant"): value for key, value in _gemma4(assistant_sizes(s))[0].items()}
    own = {"embedding_length_out": s.hidden, "nextn_predict_layers": 2, "attention.shared_kv_layers": 2}
    return keys | {"general.architecture": "gemma4-assistant"} | {f"gemma4-assistant.{k}": v for k, v in own.items()}


def _write(path, family, s, keys, randoms, types, seed, first_stream=0):
    tensors = []
    for number, (name, tensor) in enumerate(randoms.items(), first_stream):
        kind, rng = _type_for(name, tensor, types), np.random.default_rng([seed, number])
        if kind.is_float or kind.name == "Q8_0":
            data = quantize(tensor.values(rng), kind)
        else:
            data = random_blocks(kind, prod(tensor.shape) // kind.block_values, rng, tensor.spread)
        tensors.append(TensorSource(name, kind, tensor.shape, [data]))
    metadata = keys | {"general.name": f"Tiny {family}"} | synthetic.byte_tokenizer(s.vocab)
    return write_gguf(Path(path), metadata, tensors)


def write_hollow(path, family, types, **sizes) -> Path:
    """Like `write_tiny`, for any size: the weights are zeros that take no room on disk."""
    keys, randoms = recipe(family, Sizes(**sizes))
    return write_sparse(path, keys, [TensorSource(n, _type_for(n, d, types), d.shape, []) for n, d in randoms.items()])


def write_sparse(path, metadata, tensors) -> Path:
    with Path(path).open("wb") as file:
        file.truncate(file.write(encode_header(metadata, tensors)) + sum(-(-t.nbytes // 32) * 32 for t in tensors))
    return Path(path)


def recipe(family, s):
    """A family's keys, and its random tensors."""
    return _RECIPES[family](s)


def rewrite(source, target, metadata=None, tensors=None) -> Path:
    """A changed copy of a GGUF file. None removes a key or a tensor.

    A tensor's new value is an array, which is stored as F32, or a function from its old values to such an array.
    """
    file = GgufFile(source)
    keys = {key: value for key, value in {**file.metadata, **(metadata or {})}.items() if value is not None}
    table = {name: TensorSource(name, old.type, old.shape, [old.data]) for name, old in file.tensors.items()}
    for name, change in (tensors or {}).items():
        if change is None:
            del table[name]
        else:
            table[name] = float_tensor(
                name, change(dequantize_tensor(file.tensors[name])) if callable(change) else change
            )
    return write_gguf(Path(target), keys, list(table.values()))


def with_scales(source, target) -> Path:
    """A copy in which each matrix that may have a scale has one, as in a file of NVFP4."""
    rng, parts = np.random.default_rng(0), ("attn_", "ffn_", "ssm_out", "output.")
    plain = re.compile("gate_inp|_conv|_clip|_rel|_sink|_query|_[kv]_b")
    matrices = {name: t for name, t in GgufFile(source).tensors.items() if len(t.shape) > 1 and not plain.search(name)}
    scales = {
        name.replace(".weight", end): rng.uniform(0.5, 1.5, tensor.shape[:-2] or 1)
        for name, tensor in matrices.items()
        for end in (".scale", ".input_scale")
        if name.split(".", 2)[-1].startswith(parts) or name.startswith(parts)
    }
    return rewrite(source, target, tensors={name: values.astype(np.float32) for name, values in scales.items()})


def fuse(source, target, expert_biases=False, only_experts=False) -> Path:
    """A copy with all that llama.cpp's converter can join, in its order. It leaves the experts' biases apart."""
    file = GgufFile(source)
    left, table = dict(file.tensors), []
    joints = [
        *((f"ffn_{{}}_exps.{end}", ["gate", "up"], "gate_up") for end in ["weight", "bias"][: 1 + expert_biases]),
        ("attn_{}.weight", ["qkv", "gate"], "qkv_gate"),
        ("attn_{}.weight", "qkv", "qkv"),
        ("attn_{}.bias", "qkv", "qkv"),
        ("ssm_{}.weight", ["beta", "alpha"], "beta_alpha"),
        ("hc_attn_{}.weight", ["down", "inject"], "down_inject"),
        ("hc_ffn_{}.weight", ["down", "inject"], "down_inject"),
    ]
    for layer, (pattern, names, joined) in product(range(len(left)), joints[:1] if only_experts else joints):
        if (name := f"blk.{layer}.{pattern}").format(names[0]) in left:
            parts = [left.pop(name.format(part)) for part in names]
            shape = list(parts[0].shape)
            axis = len(shape) - (1 if name.endswith("bias") else 2)
            shape[axis] = sum(part.shape[axis] for part in parts)
            data = np.hstack([part.data.reshape(prod(shape[:axis]), -1) for part in parts])
            table.append(TensorSource(name.format(joined), parts[0].type, tuple(shape), [data]))
    table += [TensorSource(name, old.type, old.shape, [old.data]) for name, old in left.items()]
    return write_gguf(Path(target), file.metadata, table)


def float_tensor(name, values):
    return TensorSource(name, TYPES["F32"], values.shape, [quantize(values, TYPES["F32"])])


def _type_for(name, tensor, types):
    by_ending = types if isinstance(types, Mapping) else {"": types}
    endings = [end for end in by_ending if name.endswith((end, f"{end}.weight")) and (end or tensor.is_matrix)]
    fallback = TYPES["Q8_0" if tensor.is_matrix else "F32"]
    kind = TYPES[by_ending[max(endings, key=len)]] if endings else fallback
    return kind if tensor.shape[-1] % kind.block_values == 0 and (tensor.is_matrix or kind.is_float) else fallback


def _mtp_layer(family, s):
    """The keys of a file that holds an MTP layer, and that layer's random tensors."""
    keys, randoms = recipe(family, s)[0], recipe(family, replace(s, layers=1, attention_interval=1))[1]
    layer = {name.removeprefix("blk.0."): tensor for name, tensor in randoms.items() if name.startswith("blk.0.")}
    if family == "glm5-next":
        layer = _glm_block(s, 1)
    if family == "qwen4exp":
        ratios = "qwen4exp.attention.compress_ratios"
        keys[ratios] = np.append(keys[ratios], np.int32(0))
        ends = {f"hc_head_{part}": randoms[f"output_hc_{part}.weight"] for part in ("norm", "down", "up")}
        ends["hnorm"] = norm(s.streams * s.hidden)
    else:
        ends = {"shared_head_norm": norm(s.hidden), "hnorm": norm(s.hidden)}
    ends |= {"enorm": norm(s.hidden), "eh_proj": matrix(s.hidden, 2 * s.hidden)}
    layer |= {f"nextn.{name}.weight": tensor for name, tensor in ends.items()}
    keys |= {f"{family}.block_count": s.layers + 1, f"{family}.nextn_predict_layers": 1}
    return keys, {f"blk.{s.layers}.{name}": tensor for name, tensor in layer.items()}


def _qwen4exp(s):
    # With larger blocks, the choices of experts and indexer blocks that int8 rounding tips over would alone use up the
    # accuracy bar, in llama.cpp as well. With smaller ones, a wrong block could hide within it.
    return synthetic.qwen4exp_keys(s), synthetic.qwen4exp_tensors(s, output_gain=0.7)


def _granitemoe(s):
    keys = {
        "feed_forward_length": s.width,
        "attention.scale": 1.5 / sqrt(s.head_size),
        "rope.dimension_count": s.head_size,
        "embedding_scale": 3.0,
        "residual_scale": 0.5,
        "logit_scale": 4.0,
    }
    # The head is the embedding. The last norm has mixed signs, or each token would predict itself.
    randoms = {
        "token_embd.weight": matrix(s.vocab, s.hidden, gain=5),
        "output_norm.weight": RandomTensor((s.hidden,), 1.0),
    }
    block = synthetic.expert_tensors(s, output_gain=2) | _attention(s, output_gain=2)
    return family_keys("granitemoe", s, keys), randoms | _in_every_layer(s, block | {"ffn_norm.weight": norm(s.hidden)})


def _qwen35moe(s):
    """Flash-Next's blocks, between plain norms."""
    keys, randoms = synthetic.qwen4exp_keys(s), synthetic.qwen4exp_tensors(s, output_gain=0.7)
    lacks = ("hyper_connection", "hc_", "indexer", "compress_ratios", "ple.", "ple_", "per_layer")
    keys, randoms = ({k: v for k, v in d.items() if not any(part in k for part in lacks)} for d in (keys, randoms))
    keys = {key.replace("qwen4exp", "qwen35moe"): value for key, value in keys.items()}
    norms = {"attn_norm.weight": norm(s.hidden), "post_attention_norm.weight": norm(s.hidden)}
    return keys | {"general.architecture": "qwen35moe"}, randoms | _ends(s) | _in_every_layer(s, norms)


def _qwen3moe(s):
    keys = {"feed_forward_length": 3 * s.hidden, "expert_feed_forward_length": s.width}
    block = synthetic.expert_tensors(s, output_gain=0.7) | _attention(s, output_gain=1)
    block |= _head_norms(s) | {"ffn_norm.weight": norm(s.hidden)}
    return family_keys("qwen3moe", s, keys), _ends(s) | _in_every_layer(s, block)


def _gpt_oss(s):
    keys = {
        "feed_forward_length": s.width,
        "expert_feed_forward_length": s.width,
        "attention.sliding_window": WINDOW,
        "attention.layer_norm_rms_epsilon": 1e-5,
        # These end YaRN's ramp at pairs 1.006 and 11.000 of 32, so llama.cpp's rounding of them does not show.
        "rope.freq_base": 66000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 8.0,
        "rope.scaling.original_context_length": 285,
    }
    block = _attention(s, output_gain=0.7) | synthetic.expert_tensors(s, output_gain=0.04)
    # Large enough to reach the clamps.
    block |= {f"ffn_{part}_exps.weight": matrix(s.experts, s.width, s.hidden, gain=4) for part in ("gate", "up")}
    spreads = {"attn_output": 0.2, "ffn_gate_inp": 1.5, "ffn_gate_exps": 3, "ffn_up_exps": 3, "ffn_down_exps": 0.3}
    matrices = {name.removesuffix(".weight"): tensor for name, tensor in block.items() if tensor.is_matrix}
    block |= {
        f"{name}.bias": RandomTensor(tensor.shape[:-1], spreads.get(name, 0.5)) for name, tensor in matrices.items()
    }
    block |= {"attn_sinks.weight": RandomTensor((s.heads,), 1.0, 4.0), "post_attention_norm.weight": norm(s.hidden)}
    return family_keys("gpt-oss", s, keys), _ends(s) | _in_every_layer(s, block)


def _llama(s):
    """With Llama 3's stored divisors of RoPE's frequencies."""
    randoms = _ends(s) | {"rope_freqs.weight": RandomTensor((s.head_size // 2,), 0.4, 2.5)}
    block = _attention(s, output_gain=1.5) | _dense(s)
    return _dense_keys("llama", s), randoms | _in_every_layer(s, block)


def _qwen3(s):
    block = _attention(s, output_gain=1.5) | _head_norms(s) | _dense(s)
    return _dense_keys("qwen3", s), _ends(s) | _in_every_layer(s, block)


def _qwen35(s):
    keys, randoms = _qwen35moe(s)
    keys = {key: value for key, value in _renamed(keys, "qwen35").items() if "expert" not in key}
    block = {name: tensor for name, tensor in _dense(s).items() if tensor.is_matrix}
    randoms = {name: tensor for name, tensor in randoms.items() if "ffn_" not in name}
    return keys | {"qwen35.feed_forward_length": s.width}, randoms | _in_every_layer(s, block)


def _qwen3next(s):
    keys, randoms = _qwen35moe(s)
    for name in [name for name in randoms if "ssm_beta" in name]:
        del randoms[name], randoms[name.replace("beta", "alpha")]
        randoms[name.replace("beta", "ba")] = matrix(2 * s.value_heads, s.hidden)
    return {key: value for key, value in _renamed(keys, "qwen3next").items() if "sections" not in key}, randoms


def _gemma3(s):
    keys = {"attention.sliding_window": WINDOW, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    keys |= {"rope.freq_base": 1e5, "rope.freq_base_swa": 500.0}
    return _dense_keys("gemma3", s, keys), _gemma_ends(s) | _in_every_layer(s, _gemma_block(s))


def _gemma4(s):
    """Every second layer sees the whole context, with one wide KV head whose values are its keys."""
    slides, wide = np.arange(s.layers) % 2 == 0, replace(s, head_size=2 * s.head_size, kv_heads=1)
    keys = {
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": np.where(slides, s.kv_heads, 1).astype(np.int32),
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.freq_base": 1e5,
        "rope.freq_base_swa": 500.0,
        "final_logit_softcapping": 3.0,
    }
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        keys |= {key: wide.head_size, f"{key}_swa": s.head_size}
    randoms = _gemma_ends(s) | {"rope_freqs.weight": RandomTensor((s.head_size,), 0.4, 2.5)}
    for layer in range(s.layers):
        sizes = s if slides[layer] else wide
        block = _gemma_block(sizes) | {"layer_output_scale.weight": RandomTensor((1,), 0.05, 0.8)}
        block["attn_q_norm.weight"] = norm(sizes.head_size, sizes.head_size**-0.5)  # the scores have no scale
        randoms |= {f"blk.{layer}.{n}": t for n, t in block.items() if slides[layer] or n != "attn_v.weight"}
    return _dense_keys("gemma4", s, keys), randoms


def _gemma4_e(s):
    """As E2B: each layer has embeddings, and those after the second share KV caches and are twice as wide."""
    (keys, randoms), widths = _gemma4(s), np.where(np.arange(s.layers) < 2, s.width, 2 * s.width).astype(np.int32)
    own = {"attention.shared_kv_layers": s.layers - 2, "feed_forward_length": widths}
    own["embedding_length_per_layer_input"] = width = LAYER_INPUT
    randoms |= {
        "per_layer_token_embd.weight": matrix(s.vocab, s.layers * width),
        "per_layer_model_proj.weight": matrix(s.layers * width, s.hidden),
        "per_layer_proj_norm.weight": norm(width),
    }
    block = {"inp_gate.weight": matrix(width, s.hidden), "proj.weight": matrix(s.hidden, width)}
    randoms |= _in_every_layer(s, block | {"post_norm.weight": norm(s.hidden, 0.5)})
    for layer in range(2, s.layers):
        randoms |= {f"blk.{layer}.{name}": t for name, t in _dense(replace(s, width=2 * s.width)).items()}
    return keys | {f"gemma4.{key}": value for key, value in own.items()}, randoms


def _gemma4_moe(s):
    keys, randoms = _gemma4(replace(s, width=s.shared_width))
    own = {"expert_count": s.experts, "expert_used_count": s.used, "expert_feed_forward_length": s.width}
    block = synthetic.expert_tensors(s, output_gain=1)
    block |= {f"{name}.weight": norm(s.hidden) for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")}
    block |= {"ffn_gate_inp.scale": norm(s.hidden, sqrt(s.hidden)), "ffn_down_exps.scale": norm(s.experts)}
    return keys | {f"gemma4.{key}": value for key, value in own.items()}, randoms | _in_every_layer(s, block)


def _gemma_ends(s):
    """The head is the embedding, as in Granite."""
    return {"token_embd.weight": matrix(s.vocab, s.hidden), "output_norm.weight": RandomTensor((s.hidden,), 1.5)}


def _gemma_block(s):
    after = {f"post_{name}_norm.weight": norm(s.hidden, 0.5) for name in ("attention", "ffw")}
    return _attention(s, output_gain=1) | _head_norms(s) | _dense(s) | after


def _inkling(s):
    """Groups of two layers, whose second sees the whole context. All groups but the first run three times."""
    slides, queries, kv = np.arange(s.layers) % 2 == 0, s.heads * s.head_size, s.kv_heads * s.head_size
    keys = {"expert_feed_forward_length": s.width, "expert_weights_scale": 8.0, "final_logit_softcapping": 30.0}
    keys |= {
        "vocab_size": s.vocab + 3,
        "vocab_size_unpadded": s.vocab,
        "attn_res.block_size": 2,
        "shortconv.l_cache": 4,
    }
    keys |= {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0}
    keys |= {"loop.start": 2, "loop.end": s.layers, "loop.count": 3, "loop.gate_rank": 32}
    attention = {
        "sliding_window": WINDOW,
        "sliding_window_pattern": slides,
        "relative_length": 16,
        "relative_extent": 24,
    }
    attention |= {"key_length_swa": s.head_size, "value_length_swa": s.head_size, "qk_clip": 3.5, "relative_clip": 4.0}
    attention |= {"log_scale_floor": 9, "log_scale_alpha": 0.1}
    randoms = {name: matrix(s.vocab + 3, s.hidden) for name in ("token_embd", "output")}
    randoms |= {name: norm(s.hidden) for name in ("token_embd_norm", "output_norm", "output_res_query")}
    for layer in range(s.layers):
        rows = {"q": queries, "gate": queries, "k": kv, "v": kv, "rel": 16 * s.heads, "sink_proj": s.heads}
        rows |= {} if slides[layer] else {f"{part}_conv_proj": 4 * s.kv_heads for part in "kv"}
        block = {f"attn_{name}": matrix(count, s.hidden) for name, count in rows.items()}
        block |= {"attn_output": matrix(s.hidden, queries)}
        channels = {"attn_k": kv, "attn_v": kv, "attn_post": s.hidden, "ffn_post": s.hidden}
        block |= {f"{name}_conv": RandomTensor((count, 4), 0.5) for name, count in channels.items()}
        block["attn_rel_bias"] = RandomTensor((WINDOW if slides[layer] else 24, 16), 0.25)
        block |= {f"attn_{n}_clip": RandomTensor((s.heads, w), 0.2, 1) for n, w in (("q", s.head_size), ("rel", 16))}
        inputs = ["attn_norm"] if slides[layer] else [f"attn_{part}_inp_norm" for part in "qkv"]
        block |= {name: norm(s.hidden) for name in (*inputs, "ffn_norm", "ffn_res_query")}
        if layer:
            block["attn_res_query"] = RandomTensor((s.hidden,) if slides[layer] else (3, s.hidden), 1.0)
        for part in ("q", "k", "v", "ffn") if layer >= 2 else ():
            block |= {f"loop_{part}_ctrl_{name}": matrix(s.hidden, 32) for name in ("gain", "forget")}
            block |= {
                f"loop_{part}_ctrl_down": matrix(32, 2 * s.hidden),
                "loop_msg_query": RandomTensor((4, s.hidden), 1.0),
            }
        block |= {name.removesuffix(".weight"): t for name, t in synthetic.expert_tensors(s, output_gain=0.01).items()}
        randoms |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    randoms = {f"{name}.weight": tensor for name, tensor in randoms.items()}
    keys |= {f"attention.{key}": value for key, value in attention.items()}
    return family_keys("inkling2_loop", s, keys), randoms | _in_every_layer(
        s, {"exp_probs_b.bias": RandomTensor((s.experts,), 0.3)}
    )


def _flint(s):
    """The first layer is dense, and every second one has a sliding window."""
    slides = np.arange(s.layers) % 2 == 1
    keys = {
        "feed_forward_length": s.width,
        "expert_feed_forward_length": s.width,
        "expert_shared_feed_forward_length": s.shared_width,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,
        "leading_dense_block_count": 1,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": slides,
        "attention.rope_pattern": slides,
    }
    block = _attention(s, output_gain=1.5) | _head_norms(s) | {"ffn_norm.weight": norm(s.hidden)}
    randoms = _ends(s) | _in_every_layer(s, block | {"attn_sinks.weight": RandomTensor((s.heads,), 1.0, 2.0)})
    shared = {n.replace(".", "_shexp."): t for n, t in _dense(replace(s, width=s.shared_width)).items() if t.is_matrix}
    for layer in range(s.layers):
        block = synthetic.expert_tensors(s, output_gain=0.3) | shared if layer else _dense(s)
        randoms |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    return family_keys("flint", s, keys), randoms


def _glm(s):
    """The first layer is dense, and every second one attends. `head_size` is the latent's, and `rank` a query's."""
    keys = {"feed_forward_length": s.shared_width, "leading_dense_block_count": 1, "rope.dimension_count": 0}
    keys |= {"expert_feed_forward_length": s.width, "expert_shared_count": 1, "expert_weights_scale": 2.5}
    keys |= {f"swiglu_clamp_{kind}": np.full(s.layers, 10, np.float32) for kind in ("exp", "shexp")}
    keys |= {"ssm.conv_kernel": 4, "kda.head_dim": s.delta_size, "kda.gate_lower_bound": -5.0}
    keys |= {"expert_weights_norm": True, "attention.layer_norm_epsilon": 1e-6}
    attention = {"head_count_kv": np.arange(s.layers, dtype=np.int32) % 2, "layer_norm_rms_epsilon": 1e-5}
    attention |= {"q_lora_rank": s.rank, "kv_lora_rank": s.head_size}
    attention |= {"key_length_mla": s.head_size // 2, "value_length_mla": s.head_size // 2}
    indexer = {"head_count": s.index_heads, "key_length": s.index_size, "top_k": s.index_budget, "kpool": s.index_block}
    mixing = {"count": 4, "sinkhorn_iterations": 20, "epsilon": 1e-6}
    for prefix, group in {"attention": attention, "attention.indexer": indexer, "hyper_connection": mixing}.items():
        keys |= {f"{prefix}.{key}": value for key, value in group.items()}
    mixer = {"fn": matrix(24, 4 * s.hidden), "base": RandomTensor((24,), 1.0), "scale": norm(3)}
    mixers = {f"hc_{half}_{name}.weight": tensor for half in ("attn", "ffn") for name, tensor in mixer.items()}
    layers = {f"blk.{n}.{name}": t for n in range(s.layers) for name, t in (_glm_block(s, n) | mixers).items()}
    return family_keys("glm5-next", s, keys), _ends(s) | layers


def _glm_block(s, layer):
    size, inner, half = s.delta_size, s.heads * s.delta_size, s.head_size // 2
    if layer % 2:
        block = {"attn_q_a": matrix(s.rank, s.hidden), "attn_q_a_norm": norm(s.rank)}
        block |= {"attn_kv_a_mqa": matrix(s.head_size, s.hidden), "attn_kv_a_norm": norm(s.head_size)}
        block |= {"attn_k_b": matrix(s.heads, s.head_size, half), "attn_v_b": matrix(s.heads, half, s.head_size)}
        block |= {"attn_q_b": matrix(s.heads * half, s.rank), "attn_output": matrix(s.hidden, s.heads * half)}
        block |= dict.fromkeys(("indexer.attn_k", "indexer_compressor_gate"), matrix(s.index_size, s.hidden))
        block |= {
            "indexer.attn_q_b": matrix(s.index_heads * s.index_size, s.rank),
            "indexer.k_norm": norm(s.index_size),
        }
        block["indexer.proj"] = matrix(s.index_heads, s.hidden)
        block["indexer_compressor_ape"] = RandomTensor((s.index_block, s.index_size), 1.0)
        others = {"indexer.k_norm.bias": RandomTensor((s.index_size,), 0.3)}
    else:
        block = {f"attn_{part}": matrix(inner, s.hidden) for part in "qkv"}
        block |= {f"ssm_conv1d_{part}": RandomTensor((1, inner, 1, 4), 0.5) for part in "qkv"}
        block |= {f"ssm_{part}_a": matrix(size, s.hidden) for part in "fg"} | {"ssm_norm": norm(size)}
        block |= {f"ssm_{part}_b": matrix(inner, size) for part in "fg"} | {"ssm_beta": matrix(s.heads, s.hidden)}
        block["attn_output"] = matrix(s.hidden, inner)
        others = {"ssm_a": RandomTensor((s.heads,), 0.1, -1.0), "ssm_dt.bias": RandomTensor((inner,), 1.0, -3.0)}
    if layer:
        others |= {name.replace(".", "_shexp."): tensor for name, tensor in _dense(s).items() if tensor.is_matrix}
        others |= synthetic.expert_tensors(s, 0.1) | {"exp_probs_b.bias": RandomTensor((s.experts,), 0.3)}
    else:
        others |= _dense(replace(s, width=s.shared_width))
    block |= dict.fromkeys(("attn_norm", "ffn_norm"), norm(s.hidden))
    return {f"{name}.weight": tensor for name, tensor in block.items()} | others


def _renamed(keys, family):
    return {key.replace("qwen35moe", family): value for key, value in keys.items()} | {"general.architecture": family}


def _head_norms(s):
    return {f"attn_{part}_norm.weight": norm(s.head_size) for part in "qk"}


_RECIPES = {
    "qwen4exp": _qwen4exp,
    "granitemoe": _granitemoe,
    "qwen35moe": _qwen35moe,
    "qwen3moe": _qwen3moe,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "qwen3next": _qwen3next,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "inkling2_loop": _inkling,
    "gemma4 E": _gemma4_e,
    "gemma4 MoE": _gemma4_moe,
    "flint": _flint,
    "glm5-next": _glm,
}


def _dense_keys(family, s, own=()):
    keys = family_keys(family, s, {"feed_forward_length": s.width, **dict(own)})
    return {key: value for key, value in keys.items() if "expert" not in key}


def _dense(s):
    return {
        "ffn_norm.weight": norm(s.hidden),
        "ffn_gate.weight": matrix(s.width, s.hidden),
        "ffn_up.weight": matrix(s.width, s.hidden),
        "ffn_down.weight": matrix(s.hidden, s.width, gain=0.7),
    }


def _ends(s):
    return {
        "token_embd.weight": RandomTensor((s.vocab, s.hidden), 1.0, is_matrix=True),
        "output.weight": matrix(s.vocab, s.hidden, gain=1.5),
        "output_norm.weight": norm(s.hidden),
    }


def _attention(s, output_gain):
    return {
        "attn_norm.weight": norm(s.hidden),
        "attn_q.weight": matrix(s.heads * s.head_size, s.hidden),
        "attn_k.weight": matrix(s.kv_heads * s.head_size, s.hidden),
        "attn_v.weight": matrix(s.kv_heads * s.head_size, s.hidden),
        "attn_output.weight": matrix(s.hidden, s.heads * s.head_size, gain=output_gain),
    }


def _in_every_layer(s, block):
    return {f"blk.{layer}.{name}": tensor for layer in range(s.layers) for name, tensor in block.items()}
