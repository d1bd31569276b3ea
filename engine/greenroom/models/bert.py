"""BERT as an embedding model, in llama.cpp's layout. It has no experts and no head, so it shares no blocks."""

from dataclasses import dataclass
from typing import Literal

from greenroom.models.loader import Loader
from greenroom.weights.gguf import GgufFile
from greenroom.weights.types import Tensor

Pooling = Literal["mean", "cls", "last"]

POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}  # by llama.cpp's number
TRAINED_LENGTH = "greenroom_max_seq_length"
"""The key for sentence-transformers' limit on an input, which may be less than the positions. llama.cpp has none."""

MAX_POSITIONS = 8192  # a head's scores are held whole, and grow with the square


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class BertLayer:
    """Each norm follows its residual sum."""

    qkv: tuple[Tensor, ...]
    output: Tensor
    attention_norm: LayerNorm
    up: Tensor
    down: Tensor
    output_norm: LayerNorm


@dataclass(frozen=True)
class Bert:
    name: str
    heads: int
    epsilon: float
    pooling: Pooling
    trained_length: int  # tokens, [CLS] and [SEP] included
    embedding: Tensor
    positions: Tensor
    token_types: Tensor  # a single text takes the first row
    embedding_norm: LayerNorm
    layers: tuple[BertLayer, ...]

    @property
    def hidden(self) -> int:
        return self.embedding.columns


def is_bert(file: GgufFile) -> bool:
    return str(file.metadata.get("general.architecture")) == "bert"


def load_bert(file: GgufFile) -> Bert:
    """Reads no weights. Every tensor's shape is checked."""
    loader = Loader(file, "bert")
    hidden, width = loader.count("embedding_length"), loader.count("feed_forward_length")
    heads, context = loader.count("attention.head_count"), loader.count("context_length", least=3)
    pooling = loader.count("pooling_type", 0, least=0)
    loader.require(not loader.holds("cls") and not loader.holds("cls.output"), "the head of a reranker or classifier")
    loader.require(pooling in POOLING_TYPES, f"pooling_type = {pooling} (not mean, CLS or last-token pooling)")
    loader.require(context <= MAX_POSITIONS, f"{context:,} positions (more than {MAX_POSITIONS:,})")
    loader.expect("attention.causal", False)
    loader.expect("attention.head_count_kv", heads)
    if hidden % heads:
        raise loader.damaged(f"{heads} heads do not divide {hidden} values")

    def norm(name: str) -> LayerNorm:
        return LayerNorm(loader.floats(name, hidden), loader.floats(name, hidden, suffix=".bias"))

    def layer(block: str) -> BertLayer:
        return BertLayer(
            qkv=tuple(loader.matrices(block + "attn_{}", dict.fromkeys("qkv", hidden), "qkv", hidden, biased=True)),
            output=loader.matrix(block + "attn_output", hidden, hidden, biased=True),
            attention_norm=norm(block + "attn_output_norm"),
            up=loader.matrix(block + "ffn_up", width, hidden, biased=True),
            down=loader.matrix(block + "ffn_down", hidden, width, biased=True),
            output_norm=norm(block + "layer_output_norm"),
        )

    model = Bert(
        name=loader.name,
        heads=heads,
        epsilon=loader.number("attention.layer_norm_epsilon"),
        pooling=POOLING_TYPES[pooling],
        trained_length=min(loader.count(TRAINED_LENGTH, context, least=3), context),
        embedding=loader.table("token_embd", hidden),
        positions=loader.matrix("position_embd", context, hidden),
        token_types=loader.table("token_types", hidden),
        embedding_norm=norm("token_embd_norm"),
        layers=tuple(layer(f"blk.{index}.") for index in range(loader.count("block_count"))),
    )
    loader.refuse_leftovers()
    return model
