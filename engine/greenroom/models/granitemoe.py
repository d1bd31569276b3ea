"""Granite 3 MoE: dense attention and routed experts on one residual stream, with four fixed scales."""

from dataclasses import replace

from greenroom.models.blocks import Layer, Model
from greenroom.models.loader import Loader


def build(loader: Loader) -> Model:
    hidden = loader.count("embedding_length")
    loader.expect("expert_shared_feed_forward_length", 0)
    loader.expect("rope.scaling.finetuned", True)  # in this family, false turns RoPE off

    def layer(index: int) -> Layer:
        block = f"blk.{index}."
        # Converters interleave the two halves of each query and key head.
        attention = loader.attention(block, hidden, adjacent=True)
        return Layer(
            mixer_norm=loader.norm(block + "attn_norm", hidden),
            mixer=replace(attention, scale=loader.number("attention.scale", attention.scale)),
            moe_norm=loader.norm(block + "ffn_norm", hidden),
            moe=loader.moe(index, hidden, loader.count("feed_forward_length")),
        )

    return replace(
        loader.model(hidden, layer),
        embedding_scale=loader.number("embedding_scale", 1.0),
        residual_scale=loader.number("residual_scale", 1.0),
        logit_scale=1 / loader.number("logit_scale"),
    )
