"""Ollama's converter has its own names for some keys and tensors. These are read as llama.cpp's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from greenroom.weights.gguf_header import BadHeader
from greenroom.weights.types import Tensor

Contents = tuple[Mapping[str, Any], list[Tensor]]


def as_llama_cpp(metadata: Mapping[str, Any], tensors: list[Tensor]) -> Contents:
    """A file of llama.cpp's own stays as it is."""
    translate = {"qwen35moe": _qwen35moe, "gptoss": _gpt_oss}.get(str(metadata.get("general.architecture")))
    return translate(metadata, tensors) if translate else (metadata, tensors)


def _qwen35moe(metadata: Mapping[str, Any], tensors: list[Tensor]) -> Contents:
    keys, kv_heads = dict(metadata), metadata.get("qwen35moe.attention.head_count_kv")
    if isinstance(kv_heads, np.ndarray) and kv_heads.dtype.kind in "iu" and kv_heads.size:  # 0 in DeltaNet layers
        keys["qwen35moe.attention.head_count_kv"] = int(kv_heads.max())
        keys.setdefault("qwen35moe.attention.recurrent_layers", kv_heads == 0)
    # The vision encoder, its projector, and an MTP layer that was left as in the safetensors files.
    text = [tensor for tensor in tensors if not tensor.name.startswith(("v.", "mm.", "mtp."))]
    return keys, _renamed(text, {"ssm_dt": "ssm_dt.bias"})


def _gpt_oss(metadata: Mapping[str, Any], tensors: list[Tensor]) -> Contents:
    if any("ffn_gate_up_exps" in tensor.name for tensor in tensors):  # llama.cpp's has the gate's rows first
        raise BadHeader("has an early layout of Ollama's, in which the rows of gate and up alternate")
    keys = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
    keys |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
    keys.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if down := next((tensor for tensor in tensors if tensor.name == "blk.0.ffn_down_exps.weight"), None):
        keys.setdefault("gpt-oss.expert_feed_forward_length", down.columns)
    names = {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    }
    return keys, _renamed(tensors, names)


def _renamed(tensors: list[Tensor], names: Mapping[str, str]) -> list[Tensor]:
    """`names` leave out the layer's prefix."""

    def rename(tensor: Tensor) -> Tensor:
        name = tensor.name.split(".", 2)[-1]
        return replace(tensor, name=tensor.name.removesuffix(name) + names[name]) if name in names else tensor

    return list(map(rename, tensors))
