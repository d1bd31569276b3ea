"""A large MTP layer's experts are requantised to Q2_0 on their way to the GPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from greenroom.backends.cuda import weights
from greenroom.experts.layout import ExpertLayout
from greenroom.generation.inputs import embed
from greenroom.models.blocks import FeedForward
from greenroom.planner import cuda_memory
from greenroom.weights.dequantize import dequantize, dequantize_tensor
from greenroom.weights.types import TYPES, Tensor
from tests.backends.cuda.test_backend import SMALL, errors, some_tokens
from tests.support.blocks import random_blocks
from tests.support.feeding import decode_logits, load
from tests.support.tiny import write_tiny, write_tiny_mtp

Q2_0 = TYPES["Q2_0"]
SHAPE = EXPERTS, ROWS, COLUMNS = 5, 35, 256  # more blocks than one block of threads takes


def stack(name, seed):
    kind = TYPES[name]
    data = random_blocks(kind, EXPERTS * ROWS * COLUMNS // kind.block_values, np.random.default_rng(seed), 0.02)
    return Tensor(name, kind, SHAPE, data)


def as_floats(matrix):
    return replace(matrix, type=TYPES["F32"], data=dequantize_tensor(matrix).reshape(-1).view(np.uint8))


def on_the_gpu(new_gpu, *matrices):
    """The values that the GPU holds of each, as blocks of 64."""
    held = FeedForward(*(replace(matrix, type=Q2_0) for matrix in matrices))
    layout = ExpertLayout.of(held)
    slots = np.empty((EXPERTS, layout.nbytes), np.uint8)
    with closing(new_gpu()) as gpu, gpu.working():
        first = weights.load_experts(FeedForward(*matrices), held, gpu)
        gpu.copy_back(np.array([[slots.ctypes.data, first, slots.nbytes]], np.int64))
    parts = (slots[:, at : at + size] for at, size in zip(layout.offsets, layout.sizes, strict=True))
    return [dequantize(part, Q2_0).reshape(-1, 64) for part in parts]


def least_errors(blocks):
    """Of each block, over 400 scales."""
    scales = np.abs(blocks).max(1, keepdims=True) * np.linspace(-1, 1, 400, dtype=np.float32)[:, None, None]
    return np.square(np.rint(blocks / scales).clip(-1, 2) * scales - blocks).sum(-1).min(0)


def test_the_squared_error_is_near_the_least_possible(new_gpu, monkeypatch):
    matrices = stack("Q4_K", 0), stack("Q8_0", 1), stack("F32", 2)
    monkeypatch.setattr(weights, "_STAGING_BYTES", 2 * matrices[0].matrix_bytes)  # rounds of 2, 2 and 1 experts
    for matrix, held in zip(matrices, on_the_gpu(new_gpu, *matrices), strict=True):
        blocks = dequantize_tensor(matrix).reshape(-1, 64)
        excess = np.square(held - blocks).sum(-1) / least_errors(blocks)
        assert excess.mean() < 1.01 and excess.max() < 1.1


def test_values_that_q2_0_can_hold_stay_exact(new_gpu):
    """Also blocks of zeros and of a lone value, and a stack with gaps."""
    small = stack("Q2_0", 3)
    values = dequantize_tensor(small).reshape(-1, 64)
    odd = values.copy()
    odd[::3], odd[::6, 5] = 0, -0.75
    fused = np.hstack([part.reshape(EXPERTS, -1) for part in (values, odd)]).view(np.uint8)
    gate, up = (Tensor("fused", TYPES["F32"], SHAPE, half) for half in np.hsplit(fused, 2))
    np.testing.assert_array_equal(on_the_gpu(new_gpu, gate, up, small), [values, odd, values])


def test_a_requantised_layer_drafts_alike_and_changes_no_logit(open_cuda, tmp_path, monkeypatch):
    """Its gate and up are floats that Q2_0 can hold, so that only the rounding of activations is left to differ."""
    sizes = SMALL | {"hidden": 128}  # the rows of down are no whole blocks, so it stays as it is
    path = write_tiny_mtp(tmp_path / "draft.gguf", {"gate_exps": "Q2_0", "up_exps": "Q2_0"}, **sizes)
    model = load(write_tiny(tmp_path / "model.gguf", "qwen4exp", **sizes), path)
    layer = model.mtp.layer
    gate, up, down = layer.moe.experts.matrices
    layer = replace(layer, moe=replace(layer.moe, experts=FeedForward(as_floats(gate), as_floats(up), down)))
    model = replace(model, mtp=replace(model.mtp, layer=layer))
    tokens = some_tokens(model, 10)

    def run():
        with open_cuda(model, expert_cache=model.expert_count) as backend:
            logits, drafts = [], []
            for at in range(1, len(tokens)):
                logits.append(decode_logits(backend, model, tokens[:at], start=at - 1))
                drafts.append(backend.draft(embed(model, tokens, at, at + 1)).logits().copy())
        return np.vstack(logits).tobytes(), np.stack(drafts)

    logits, drafts = run()
    monkeypatch.setattr(cuda_memory, "MTP_EXPERT_BYTES", 0)
    same_logits, small_drafts = run()
    assert same_logits == logits
    assert 0 < errors(drafts, small_drafts).max() < 0.02
