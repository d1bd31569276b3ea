"""What one token asks of a device, from the model's blocks: the weights that it is multiplied by, and the kernels."""

from typing import NamedTuple

from greenroom.models.blocks import HyperMixer, Layer, Model, PreNorm, RmsNorm, SinkhornMixer
from greenroom.models.depth_blocks import DepthNorm
from greenroom.models.mixer_blocks import Attention, DeltaNet
from greenroom.models.per_model import per_model

# A kernel that waits for memory several times in turn, or iterates, counts as several.
_NORM_KERNELS = {RmsNorm: 1, HyperMixer: 2, DepthNorm: 2, SinkhornMixer: 8}
_MESSAGE_KERNELS = 6  # a second mix, two products and the sum


class Weights(NamedTuple):
    dense: int  # without the head
    routed: int


def passes(model: Model) -> float:
    """How often a token runs through a layer, on average."""
    return len(model.routed_layers) / len(model.layers)


@per_model
def weights(model: Model) -> Weights:
    dense = sum(tensor.rows * tensor.columns for tensor in model.body_tensors())
    expert = sum(matrix.rows * matrix.columns for layer in model.layers for matrix in layer.moe.experts.matrices)
    return Weights(int(dense * passes(model)), int(expert * model.experts_used * passes(model)))


def attention_flops(model: Model, tokens: int) -> int:
    """Of a token with so many before it."""
    blocks = (layer.mixer for layer in model.all_layers if isinstance(layer.mixer, Attention))
    return sum(4 * block.heads * block.head_size * block.attended_tokens(tokens) for block in blocks)


@per_model
def kernels(model: Model) -> int:
    """Of a GPU's pass through the layers."""
    return sum(map(_layer_kernels, model.all_layers))


def _layer_kernels(layer: Layer) -> int:
    norms = sum(map(_norm_kernels, (layer.mixer_norm, layer.moe_norm, *(layer.kv_norms or ()))))
    outputs = layer.mixer_post_norm, layer.moe_post_norm, layer.mixer_write, layer.moe_write
    experts = 5 if layer.moe.router else 4  # the router, dispatch, two products and their sum
    further = 5 * bool(layer.parallel) + 4 * bool(layer.input) + sum(map(bool, outputs))
    return norms + _mixer_kernels(layer.mixer) + experts + further


def _norm_kernels(norm: PreNorm) -> int:
    return _NORM_KERNELS[type(norm)] + _MESSAGE_KERNELS * (isinstance(norm, DepthNorm) and bool(norm.message))


def _mixer_kernels(block: Attention | DeltaNet) -> int:
    """With the products before and after it."""
    if isinstance(block, DeltaNet):
        return 4 + 5 * bool(block.kda)
    return 7 + bool(block.value_norm) + 2 * bool(block.indexer) + 9 * bool(block.latent) + 5 * bool(block.relative)
