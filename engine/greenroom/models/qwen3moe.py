"""Qwen3 MoE: attention with normalised queries and keys, and routed experts."""

from greenroom.models.blocks import Layer, Model
from greenroom.models.loader import Loader


def build(loader: Loader) -> Model:
    hidden, width = loader.count("embedding_length"), loader.count("expert_feed_forward_length")

    def layer(index: int) -> Layer:
        block = f"blk.{index}."
        return Layer(
            mixer_norm=loader.norm(block + "attn_norm", hidden),
            mixer=loader.attention(block, hidden, normed=True, yarn="whole pairs"),
            moe_norm=loader.norm(block + "ffn_norm", hidden),
            moe=loader.moe(index, hidden, width),
        )

    return loader.model(hidden, layer)
