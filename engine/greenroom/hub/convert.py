"""Converts a Granite MoE model from safetensors to a GGUF file laid out as llama.cpp's converter would."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from math import isfinite, prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from greenroom.errors import UserError
from greenroom.hub import checksums, safetensors_folder
from greenroom.hub.convert_tokenizer import tokenizer_keys
from greenroom.progress import Progress, silent
from greenroom.weights.dequantize import dequantize
from greenroom.weights.gguf_header import MAX_TENSORS, Header, TableEntry
from greenroom.weights.gguf_writer import TensorSource, write_gguf
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES, QuantType

FORMAT_VERSION = 1
"""Raise it when a conversion's result changes: files converted before are then made again."""

_PIECE_VALUES = 2**18  # small enough to be quantised within the CPU's cache
_FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "BF16": 32}

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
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


def convert_safetensors(
    folder: Path, target: Path, progress: Progress = silent, kind: QuantType = TYPES["Q8_0"]
) -> Path:
    """Matrices become `kind`; norms and routers stay float32. `target` appears whole or not at all."""
    safetensors_folder.check_folder(folder)
    if target.exists() and any(target.samefile(source) for source in safetensors_folder.present_files(folder)):
        raise UserError(f"Writing {target} would replace one of the model's own files. Choose another name.")
    config = safetensors_folder.read_config(folder, str(folder))
    keys = _model_keys(config, folder)
    for name in safetensors_folder.weight_files(folder):
        checksums.verify(folder / name, progress)
    with ExitStack() as files:
        weights = _Weights(folder, files)
        tensors = list(_granite_tensors(weights, keys, kind, tied=bool(config.get("tie_word_embeddings"))))
        metadata = _metadata(folder, keys, kind) | tokenizer_keys(folder, keys["vocab_size"])
        return write_gguf(target, metadata, tensors, progress, "Converting")


def converted_header(folder: Path) -> Header:
    """What a conversion would write, but for the tokenizer and the offsets. It reads only the config."""
    config, kind = safetensors_folder.read_config(folder, str(folder)), TYPES["Q8_0"]
    keys = _model_keys(config, folder)
    tensors = islice(_granite_tensors(_Unread(), keys, kind, bool(config.get("tie_word_embeddings"))), MAX_TENSORS)
    return _metadata(folder, keys, kind), [TableEntry(t.name, t.shape, t.type.id, 0) for t in tensors]


def _metadata(folder: Path, keys: dict[str, Any], kind: QuantType) -> dict[str, Any]:
    return {
        "general.architecture": "granitemoe",
        "general.name": _name_of(folder.resolve()),
        "general.file_type": _FILE_TYPES[kind.name],
        "general.quantization_version": 2,
        "greenroom.format_version": FORMAT_VERSION,
        **{f"granitemoe.{key}": value for key, value in keys.items()},
    }


def _name_of(folder: Path) -> str:
    """In Hugging Face's cache a model's folder is models--OWNER--NAME/snapshots/COMMIT."""
    return folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name


def _model_keys(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    def refuse(field: str) -> UserError:
        found = f"{field} = {str(config[field])[:80]}" if field in config else f"no {field}"
        return UserError(
            f"{folder / safetensors_folder.CONFIG} has {found}, which is not supported. Choose another model."
        )

    if config.get("rope_scaling"):
        raise refuse("rope_scaling")
    if isinstance(rope := config.get("rope_parameters"), dict):  # where transformers 5 keeps RoPE's fields
        config = config | rope
    for field, only in _ONLY.items():
        if config.get(field, only) != only:
            raise refuse(field)
    for field in _SIZES.values():
        if type(size := config.get(field)) is not int or not 0 < size < 2**31:
            raise refuse(field)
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


class _Weights:
    """The tensors of safetensors files, read a piece at a time."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder = folder
        self._tensors: dict[str, tuple[BinaryIO, int, dict[str, Any]]] = {}  # the file, its data's start, the entry
        for name in safetensors_folder.weight_files(folder):
            try:
                # The library checks the header. It would need torch to read bfloat16, and a CPU's engine may have none.
                with safe_open(folder / name, "numpy") as checked:
                    keys = checked.keys()
                file = files.enter_context((folder / name).open("rb"))
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            except (SafetensorError, OSError) as error:
                raise self._damaged(f"{name} cannot be read ({error})") from None
            self._tensors |= {key: (file, file.tell(), header[key]) for key in keys}

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"The model in {self._folder} is damaged: {problem}. Download it again.")

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            raise self._damaged(f"the tensor {name} is missing")
        *_, entry = self._tensors[name]
        found, dtype = tuple(entry["shape"]), entry["dtype"]
        if found != shape or dtype not in ("F32", "F16", "BF16"):
            raise self._damaged(f"{name} is {dtype} {found}, and its config calls for floats {shape}")

    def pieces(self, name: str, step: int) -> Iterator[NDArray[np.float32]]:
        """`step` entries of the first axis at a time."""
        file, data_start, entry = self._tensors[name]
        (length, *inner), (first, end) = entry["shape"], entry["data_offsets"]
        stride = (end - first) // length
        for start in range(0, length, step):
            file.seek(data_start + first + start * stride)
            data = np.frombuffer(file.read(min(step, length - start) * stride), np.uint8)
            piece = dequantize(data, TYPES[entry["dtype"]]).reshape(-1, *inner)
            if not np.isfinite(piece).all():
                raise self._damaged(f"{name} holds values that are not finite")
            yield piece


class _Unread:
    """Stands for weights that are as the config says."""

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        pass

    def pieces(self, name: str, step: int) -> Iterator[NDArray[np.float32]]:
        return iter(())


def _granite_tensors(
    weights: _Weights | _Unread, keys: dict[str, Any], kind: QuantType, tied: bool
) -> Iterator[TensorSource]:
    hidden, width, experts = keys["embedding_length"], keys["feed_forward_length"], keys["expert_count"]
    head_size = keys["rope.dimension_count"]
    kv_rows, f32 = keys["attention.head_count_kv"] * head_size, TYPES["F32"]

    def plain(name: str, source: str, kind: QuantType, *shape: int) -> TensorSource:
        weights.check(source := f"{source}.weight", shape)
        pieces = weights.pieces(source, max(1, _PIECE_VALUES // prod(shape[1:])))
        return TensorSource(f"{name}.weight", kind, shape, (quantize(piece, kind) for piece in pieces))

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
