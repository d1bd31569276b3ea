"""The blocks that Qwen3.5 and its successors share. Their norm weights are stored with the 1 already added."""

from dataclasses import replace

from greenroom.models.blocks import Attention, DeltaNet, Layer, Model, Moe, MtpLayer, Reader, SharedExpert
from greenroom.models.parts import DELTA_NET_HEAD_SIZES, Parts


def mixer(parts: Parts, layer: int, hidden: int, silu_gate: bool) -> Attention | DeltaNet:
    if parts.has("attention.recurrent_layers"):
        recurrent = parts.of_layer("attention.recurrent_layers", layer)
    else:
        recurrent = (layer + 1) % parts.count("full_attention_interval", 4)
    return _delta_net(parts, f"blk.{layer}.", hidden, silu_gate) if recurrent else attention(parts, layer, hidden)


def attention(parts: Parts, layer: int, hidden: int) -> Attention:
    # For text, the three axes of rope.dimension_sections coincide.
    return parts.attention(f"blk.{layer}.", hidden, gated=True, normed=True)


def moe(parts: Parts, layer: int, hidden: int) -> Moe:
    block = f"blk.{layer}."
    shared = SharedExpert(
        expert=parts.feed_forward(block + "ffn_{}_shexp", hidden, parts.count("expert_shared_feed_forward_length")),
        gate=parts.matrix(block + "ffn_gate_inp_shexp", 1, hidden),
    )
    return replace(parts.moe(layer, hidden, parts.count("expert_feed_forward_length")), shared=shared)


def draft(parts: Parts, model: Model, layer: Layer, head_reader: Reader) -> MtpLayer:
    block = f"blk.{len(model.layers)}.nextn."
    for copy in "embed_tokens", "shared_head_head":  # of the model's embedding and head, which serve instead
        if parts.holds(block + copy):
            parts.matrix(block + copy, model.vocab, model.hidden)
    return MtpLayer(
        embedding_norm=parts.floats(block + "enorm", model.hidden),
        state_norm=parts.floats(block + "hnorm", model.streams * model.hidden),
        join=parts.matrix(block + "eh_proj", model.hidden, 2 * model.hidden),
        layer=layer,
        head_reader=head_reader,
        path=parts.path,
    )


def _delta_net(parts: Parts, block: str, hidden: int, silu_gate: bool) -> DeltaNet:
    size = parts.count("ssm.state_size")
    key_heads, value_heads = parts.count("ssm.group_count"), parts.count("ssm.time_step_rank")
    parts.require(size in DELTA_NET_HEAD_SIZES, f"a DeltaNet head size of {size} (not 32, 64 or 128)")
    parts.expect("ssm.inner_size", value_heads * size)  # value heads as large as key heads
    parts.expect("ssm.v_head_reordered", True)  # Ollama's key for the order that llama.cpp always has
    if value_heads % key_heads:
        raise parts.damaged(f"{value_heads} DeltaNet value heads cannot share {key_heads} key heads")
    channels = (2 * key_heads + value_heads) * size
    qkv, gate = parts.matrices(block + "attn_{}", {"qkv": channels, "gate": value_heads * size}, "qkv_gate", hidden)
    beta, alpha = parts.matrices(block + "ssm_{}", {"beta": value_heads, "alpha": value_heads}, "beta_alpha", hidden)
    return DeltaNet(
        qkv=qkv,
        gate=gate,
        alpha=alpha,
        beta=beta,
        conv=parts.floats(block + "ssm_conv1d", channels, parts.count("ssm.conv_kernel", least=2)),
        decay_rate=parts.floats(block + "ssm_a", value_heads, suffix=""),
        time_bias=parts.floats(block + "ssm_dt", value_heads, suffix=".bias"),
        norm=parts.floats(block + "ssm_norm", size),
        output=parts.matrix(block + "ssm_out", hidden, value_heads * size),
        key_heads=key_heads,
        value_heads=value_heads,
        head_size=size,
        silu_gate=silu_gate,
    )
