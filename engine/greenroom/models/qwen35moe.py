"""Qwen3.5 and 3.6 MoE: gated DeltaNet and gated attention, with routed and shared experts."""

from greenroom.models import hybrid
from greenroom.models.blocks import Attention, DeltaNet, Layer, Model, MtpLayer
from greenroom.models.parts import Parts


def build(parts: Parts) -> Model:
    hidden = parts.count("embedding_length")
    return parts.model(hidden, lambda at: _layer(parts, at, hidden, hybrid.mixer(parts, at, hidden, silu_gate=True)))


def build_mtp(parts: Parts, model: Model) -> MtpLayer:
    index, hidden = len(model.layers), model.hidden
    layer = _layer(parts, index, hidden, hybrid.attention(parts, index, hidden))
    return hybrid.draft(parts, model, layer, parts.norm(f"blk.{index}.nextn.shared_head_norm", hidden))


def _layer(parts: Parts, index: int, hidden: int, mixer: Attention | DeltaNet) -> Layer:
    return Layer(
        mixer_reader=parts.norm(f"blk.{index}.attn_norm", hidden),
        mixer=mixer,
        moe_reader=parts.norm(f"blk.{index}.post_attention_norm", hidden),
        moe=hybrid.moe(parts, index, hidden),
    )
