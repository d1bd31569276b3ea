"""Qwen3.5 and 3.6 MoE: gated DeltaNet and gated attention, with routed and shared experts."""

from greenroom.models import hybrid
from greenroom.models.blocks import Attention, DeltaNet, Layer, Model, MtpLayer
from greenroom.models.loader import Loader


def build(loader: Loader) -> Model:
    hidden = loader.count("embedding_length")
    return loader.model(hidden, lambda at: _layer(loader, at, hidden, hybrid.mixer(loader, at, hidden, silu_gate=True)))


def build_mtp(loader: Loader, model: Model) -> MtpLayer:
    index, hidden = len(model.layers), model.hidden
    layer = _layer(loader, index, hidden, hybrid.attention(loader, index, hidden))
    return hybrid.mtp_layer(loader, model, layer, loader.norm(f"blk.{index}.nextn.shared_head_norm", hidden))


def _layer(loader: Loader, index: int, hidden: int, mixer: Attention | DeltaNet) -> Layer:
    return Layer(
        mixer_norm=loader.norm(f"blk.{index}.attn_norm", hidden),
        mixer=mixer,
        moe_norm=loader.norm(f"blk.{index}.post_attention_norm", hidden),
        moe=hybrid.moe(loader, index, hidden),
    )
