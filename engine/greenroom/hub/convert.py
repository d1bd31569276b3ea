"""Converts a Granite MoE or BERT model from safetensors to a GGUF file laid out as llama.cpp's converter would."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from math import isfinite
from pathlib import Path
from typing import Any

from greenroom.errors import UserError
from greenroom.hub import checksums, convert_bert, safetensors_folder
from greenroom.hub.convert_tokenizer import tokenizer_keys
from greenroom.hub.safetensors_weights import Unread, Weights, copied
from greenroom.progress import Progress, silent
from greenroom.weights.gguf_header import MAX_TENSORS, Header, TableEntry
from greenroom.weights.gguf_writer import TensorSource, write_gguf
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES, QuantType

FORMAT_VERSION = 1
"""Raise it when a conversion's result changes: files converted before are then made again."""

_FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "BF16": 32}

_SIZES = safetensors_folder.SIZES | {
    "attention.head_count_kv": "num_key_value_heads",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "vocab_size": "vocab_size",
}
_NUMBERS = {
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ONLY = {"hidden_act": "silu", "attention_bias": False, "rope_type": "default", "quantization_config": None}


def usual_type(folder: Path) -> QuantType:
    """Q8_0 would move an embedding model's values by up to 0.01, and save only a few megabytes."""
    return TYPES["F16" if safetensors_folder.holds_bert(folder) else "Q8_0"]


def convert_safetensors(folder: Path, target: Path, progress: Progress = silent, kind: QuantType | None = None) -> Path:
    """Matrices become `kind`; norms and routers stay float32. `target` appears whole or not at all."""
    safetensors_folder.check_folder(folder)
    if target.exists() and any(target.samefile(source) for source in safetensors_folder.present_files(folder)):
        raise UserError(f"Writing {target} would replace one of the model's own files. Choose another name.")
    config = safetensors_folder.read_config(folder, str(folder))
    family, kind = config["model_type"], kind or usual_type(folder)
    keys = convert_bert.model_keys(config, folder) if family == "bert" else _model_keys(config, folder)
    for name in safetensors_folder.weight_files(folder):
        checksums.verify(folder / name, progress)
    with ExitStack() as files:
        weights = Weights(folder, files)
        if family == "bert":
            tensors = list(convert_bert.tensors(weights, config, kind))
            tokenizer = convert_bert.tokenizer_keys(folder, config)
        else:
            tensors = list(_granite_tensors(weights, keys, kind, tied=bool(config.get("tie_word_embeddings"))))
            tokenizer = tokenizer_keys(folder, keys["vocab_size"])
        return write_gguf(target, _metadata(folder, family, keys, kind) | tokenizer, tensors, progress, "Converting")


def converted_header(folder: Path) -> Header:
    """What a conversion would write, but for the tokenizer and the offsets. It reads only the config."""
    config, kind = safetensors_folder.read_config(folder, str(folder)), usual_type(folder)
    if config["model_type"] == "bert":  # nothing is planned for it, so its kind is all that matters
        return _metadata(folder, "bert", {}, kind), []
    keys = _model_keys(config, folder)
    tensors = islice(_granite_tensors(Unread(), keys, kind, bool(config.get("tie_word_embeddings"))), MAX_TENSORS)
    return _metadata(folder, "granitemoe", keys, kind), [TableEntry(t.name, t.shape, t.type.id, 0) for t in tensors]


def _metadata(folder: Path, architecture: str, keys: dict[str, Any], kind: QuantType) -> dict[str, Any]:
    return {
        "general.architecture": architecture,
        "general.name": _name_of(folder.resolve()),
        "general.file_type": _FILE_TYPES[kind.name],
        "general.quantization_version": 2,
        "greenroom.format_version": FORMAT_VERSION,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
    }


def _name_of(folder: Path) -> str:
    """In Hugging Face's cache a model's folder is models--OWNER--NAME/snapshots/COMMIT."""
    return folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name


def _model_keys(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    def refuse(field: str) -> UserError:
        return safetensors_folder.unsupported_field(folder, config, field)

    if config.get("rope_scaling"):
        raise refuse("rope_scaling")
    if isinstance(rope := config.get("rope_parameters"), dict):  # where transformers 5 keeps RoPE's fields
        config = config | rope
    safetensors_folder.check_config(folder, config, _ONLY, _SIZES.values())
    for field in _NUMBERS.values():
        if not isinstance(number := config.get(field), int | float) or not isfinite(number) or number <= 0:
            raise refuse(field)
    for field in "hidden_size", "intermediate_size":
        if config[field] % TYPES["Q8_0"].block_values:
            raise refuse(field)
    if config["hidden_size"] % (2 * config["num_attention_heads"]):
        raise refuse("num_attention_heads")
    return (
        {key: config[field] for key, field in _SIZES.items()}
        | {key: float(config[field]) for key, field in _NUMBERS.items()}
        | {"rope.dimension_count": config["hidden_size"] // config["num_attention_heads"]}
    )


def _granite_tensors(
    weights: Weights | Unread, keys: dict[str, Any], kind: QuantType, tied: bool
) -> Iterator[TensorSource]:
    hidden, width, experts = keys["embedding_length"], keys["feed_forward_length"], keys["expert_count"]
    head_size = keys["rope.dimension_count"]
    kv_rows, f32 = keys["attention.head_count_kv"] * head_size, TYPES["F32"]

    def plain(name: str, source: str, kind: QuantType, *shape: int) -> TensorSource:
        return copied(weights, f"{name}.weight", f"{source}.weight", kind, *shape)

    def interleaved(name: str, source: str, rows: int) -> TensorSource:
        """Rows i and i + head_size / 2 of a head, which RoPE turns together, become neighbours."""
        weights.check(source := f"{source}.weight", (rows, hidden))
        heads = (head.reshape(2, -1, hidden).swapaxes(0, 1) for head in weights.pieces(source, head_size))
        return TensorSource(f"{name}.weight", kind, (rows, hidden), (quantize(head, kind) for head in heads))

    def half(name: str, source: str, first_row: int) -> TensorSource:
        weights.check(source := f"{source}.weight", (experts, 2 * width, hidden))
        pieces = (quantize(expert[0, first_row : first_row + width], kind) for expert in weights.pieces(source, 1))
        return TensorSource(f"{name}.weight", kind, (experts, width, hidden), pieces)

    yield plain("token_embd", "model.embed_tokens", kind, keys["vocab_size"], hidden)
    yield plain("output_norm", "model.norm", f32, hidden)
    if not tied:
        yield plain("output", "lm_head", kind, keys["vocab_size"], hidden)
    for index in range(keys["block_count"]):
        block, layer = f"blk.{index}.", f"model.layers.{index}."
        yield plain(block + "attn_norm", layer + "input_layernorm", f32, hidden)
        yield interleaved(block + "attn_q", layer + "self_attn.q_proj", hidden)
        yield interleaved(block + "attn_k", layer + "self_attn.k_proj", kv_rows)
        yield plain(block + "attn_v", layer + "self_attn.v_proj", kind, kv_rows, hidden)
        yield plain(block + "attn_output", layer + "self_attn.o_proj", kind, hidden, hidden)
        yield plain(block + "ffn_norm", layer + "post_attention_layernorm", f32, hidden)
        yield plain(block + "ffn_gate_inp", layer + "block_sparse_moe.router.layer", f32, experts, hidden)
        yield half(block + "ffn_gate_exps", layer + "block_sparse_moe.input_linear", 0)
        yield half(block + "ffn_up_exps", layer + "block_sparse_moe.input_linear", width)
        yield plain(block + "ffn_down_exps", layer + "block_sparse_moe.output_linear", kind, experts, hidden, width)
