"""A sentence-transformers BERT model's config, tensors and WordPiece tokenizer, in llama.cpp's layout."""

import json
from collections.abc import Iterator
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from greenroom.errors import UserError
from greenroom.hub.convert_tokenizer import CONTROL, NORMAL, UNUSED
from greenroom.hub.safetensors_folder import (
    LENGTH,
    MODULES,
    POOLING,
    SIZES,
    check_config,
    read_json,
    read_text,
    unsupported_field,
)
from greenroom.hub.safetensors_weights import Weights, copied
from greenroom.models.bert import POOLING_TYPES, TRAINED_LENGTH
from greenroom.weights.gguf_writer import TensorSource
from greenroom.weights.types import TYPES, QuantType

_ONLY = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False, "quantization_config": None}
_POOLING_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_ROLES = {"bos": "cls", "eos": "sep", "seperator": "sep", "unknown": "unk", "padding": "pad", "mask": "mask"}  # sic


def model_keys(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    check_config(folder, config, _ONLY, [*SIZES.values(), "vocab_size", "type_vocab_size"])
    for field in "hidden_size", "intermediate_size":
        if config[field] % TYPES["Q8_0"].block_values:
            raise unsupported_field(folder, config, field)
    if not isinstance(epsilon := config.get("layer_norm_eps"), float) or not isfinite(epsilon) or epsilon <= 0:
        raise unsupported_field(folder, config, "layer_norm_eps")
    _check_modules(folder)
    return {key: config[field] for key, field in SIZES.items()} | {
        "attention.layer_norm_epsilon": epsilon,
        "attention.causal": False,
        "pooling_type": _pooling_type(folder),
        TRAINED_LENGTH: _trained_length(folder, config["max_position_embeddings"]),
    }


def _check_modules(folder: Path) -> None:
    """Any other module, such as Dense, would be left out of the vectors."""
    try:
        kinds = [module["type"].rpartition(".")[2] for module in json.loads(read_text(folder / MODULES))]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise UserError(f"{folder / MODULES} is damaged: it lists no modules. Download the model again.") from None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UserError(
            f"{folder / MODULES} has the modules {', '.join(kinds):.200}, and only Transformer, Pooling and Normalize "
            "are supported. Choose another model."
        )


def _pooling_type(folder: Path) -> int:
    """sentence-transformers writes either a switch for each mode, or the mode's name."""
    pooling, prefix = read_json(folder / POOLING), "pooling_mode_"
    modes = [key.removeprefix(prefix) for key, is_on in pooling.items() if key.startswith(prefix) and is_on]
    mode = "+".join(modes) or str(pooling.get("pooling_mode"))
    for number, name in POOLING_TYPES.items():
        if name == _POOLING_NAMES.get(mode, mode):
            return number
    raise UserError(f"{folder / POOLING} pools by {mode:.80}, which is not supported. Choose another model.")


def _trained_length(folder: Path, positions: int) -> int:
    length = read_json(folder / LENGTH).get("max_seq_length") if (folder / LENGTH).is_file() else None
    length = length or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return length if type(length) is int and 2 < length < positions else positions


def tensors(weights: Weights, config: dict[str, Any], kind: QuantType) -> Iterator[TensorSource]:
    hidden, width, f32 = config["hidden_size"], config["intermediate_size"], TYPES["F32"]
    root = "bert." if "bert.embeddings.word_embeddings.weight" in weights else ""

    def table(name: str, source: str, kind: QuantType, rows: str) -> TensorSource:
        return copied(weights, f"{name}.weight", f"{root}embeddings.{source}.weight", kind, config[rows], hidden)

    def biased(name: str, source: str, kind: QuantType, *shape: int) -> Iterator[TensorSource]:
        yield copied(weights, f"{name}.weight", f"{root}{source}.weight", kind, *shape)
        yield copied(weights, f"{name}.bias", f"{root}{source}.bias", f32, shape[0])

    yield table("token_embd", "word_embeddings", kind, "vocab_size")
    yield table("token_types", "token_type_embeddings", f32, "type_vocab_size")
    yield table("position_embd", "position_embeddings", f32, "max_position_embeddings")
    yield from biased("token_embd_norm", "embeddings.LayerNorm", f32, hidden)
    for index in range(config["num_hidden_layers"]):
        block, layer = f"blk.{index}.", f"encoder.layer.{index}."
        for part in "query", "key", "value":
            yield from biased(f"{block}attn_{part[0]}", f"{layer}attention.self.{part}", kind, hidden, hidden)
        yield from biased(block + "attn_output", layer + "attention.output.dense", kind, hidden, hidden)
        yield from biased(block + "attn_output_norm", layer + "attention.output.LayerNorm", f32, hidden)
        yield from biased(block + "ffn_up", layer + "intermediate.dense", kind, width, hidden)
        yield from biased(block + "ffn_down", layer + "output.dense", kind, hidden, width)
        yield from biased(block + "layer_output_norm", layer + "output.LayerNorm", f32, hidden)


def tokenizer_keys(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """A piece that begins a word gets U+2581 before it, and one that continues a word loses its ##."""
    tokenizer, vocab = read_json(folder / "tokenizer.json"), config["vocab_size"]
    try:
        kinds = [(tokenizer[part] or {}).get("type") for part in ("model", "normalizer", "pre_tokenizer")]
        if kinds != ["WordPiece", "BertNormalizer", "BertPreTokenizer"]:
            raise UserError(f"The tokenizer in {folder} is not BERT's WordPiece. Choose another model.")
        pieces, normalizer = tokenizer["model"]["vocab"], tokenizer["normalizer"]
        known = {token: (text[2:] if text[:2] == "##" else f"\u2581{text}", NORMAL) for text, token in pieces.items()}
        known |= {added["id"]: (str(added["content"]), CONTROL) for added in tokenizer["added_tokens"]}
        if not set(known) <= set(range(vocab)):
            raise ValueError(f"it has tokens past the model's {vocab}")
        texts, types = zip(*(known.get(token, (f"[PAD{token}]", UNUSED)) for token in range(vocab)), strict=True)
        lowercase, strip_accents = bool(normalizer["lowercase"]), normalizer.get("strip_accents")
        return {
            "tokenizer.ggml.model": "bert",
            "tokenizer.ggml.tokens": texts,
            "tokenizer.ggml.token_type": np.array(types, np.int32),
            "tokenizer.ggml.token_type_count": config["type_vocab_size"],
            "tokenizer.ggml.normalizer.lowercase": lowercase,
            "tokenizer.ggml.normalizer.strip_accents": lowercase if strip_accents is None else bool(strip_accents),
            **{f"tokenizer.ggml.{role}_token_id": pieces[f"[{name.upper()}]"] for role, name in _ROLES.items()},
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The tokenizer in {folder} is damaged ({error!r}). Download the model again.") from None
