"""Going back in a sequence: rejected rows, checkpoints and pages move no bit."""

import numpy as np
import pytest

from greenroom import native
from greenroom.generation.inputs import embed
from greenroom.kvcache.device_state import PAGE_TOKENS
from greenroom.settings import MAX_STEP_ROWS
from tests.support.feeding import decode_logits, load, mean_kl, opened, prefill_logits
from tests.support.tiny import MTP_FAMILIES, write_tiny

TOKENS, OTHERS = np.random.default_rng(0).integers(0, 300, (2, 300)).tolist()
SIZES = {"layers": 2, "attention_interval": 2, "hidden": 64, "width": 32, "shared_width": 32, "heads": 6}
MODELS = {
    **{family: (family, {}) for family in ("qwen4exp", "qwen35moe", "gpt-oss", "granitemoe")},
    "blocks-across-pages": ("qwen4exp", {"index_block": 3, "index_budget": 30}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    (family, sizes), path = MODELS[request.param], tmp_path_factory.mktemp("state") / "model.gguf"
    drafts = family in MTP_FAMILIES
    return load(write_tiny(path, family, mtp=drafts, **SIZES | sizes), path if drafts else None)


def spoilt_step(backend, model, position, rows, right):
    """The logits of the rows that are right. The others have other tokens, and the last of them is NaN."""
    step = embed(model, TOKENS[: position + right] + OTHERS, position, position + rows)
    step.embeddings[max(right, rows - 1) :] = np.nan
    return backend.decode(step).logits()[:right] * np.float32(model.logit_scale)


@pytest.mark.parametrize("settings", [{}, {"kv": "int8"}, {"backend": "reference"}], ids=["f16", "int8", "reference"])
def test_rejected_rows_leave_no_trace(model, settings):
    shapes = [(rows, right) for rows in range(1, MAX_STEP_ROWS + 1) for right in range(1, rows + 1)]
    shapes = np.random.default_rng(1).permutation(shapes).tolist()[: 9 if "backend" in settings else None]
    with opened(model, prefill=MAX_STEP_ROWS, **settings) as backend:  # the shortest ring for a sliding window
        found = []
        for rows, right in shapes:
            found += list(spoilt_step(backend, model, len(found), rows, right))
        expected = decode_logits(backend, model, TOKENS[: len(found)], rows=1)
    assert np.isfinite(expected).all() and np.stack(found).tobytes() == expected.tobytes()


def test_a_prefill_may_follow_any_row_of_a_step(model):
    with opened(model) as backend:
        expected = backend.prefill(embed(model, TOKENS, 0, 70))().tobytes()
        for right in range(1, MAX_STEP_ROWS + 1):
            prefill_logits(backend, model, TOKENS, [41])
            spoilt_step(backend, model, 41, MAX_STEP_ROWS, right)
            assert backend.prefill(embed(model, TOKENS, 41 + right, 70))().tobytes() == expected


@pytest.mark.parametrize(("kv", "accepted"), [("f16", [1, 3, 8]), ("int8", [4])])  # the third row ends a page
def test_a_saved_sequence_goes_on_from_any_row_of_its_last_step(model, kv, accepted):
    def going_on(backend, position):
        drafted = backend.draft(embed(model, OTHERS, position, position + 1)).logits().tobytes() if model.mtp else b""
        return drafted + decode_logits(backend, model, (TOKENS[:position] + OTHERS)[:275], start=position).tobytes()

    start, settings = PAGE_TOKENS - 3, {"kv": kv, "max_context": 275, "prefill": 64}  # the last page is short
    with opened(model, **settings) as first, opened(model, **settings) as second:
        prefill_logits(first, model, TOKENS, [64, 128, 192, start])
        first.decode(embed(model, TOKENS, start, start + MAX_STEP_ROWS))
        memory = first.sequence.memory
        checkpoint, pages = memory.checkpoint(), [memory.save_page(page) for page in range(2)]
        assert (memory.checkpoint_bytes == 0) == (model.architecture == "granitemoe")
        for position in (start + rows for rows in accepted):
            prefill_logits(second, model, OTHERS, [64, 128, 192, 256, 270])
            second.sequence.memory.restore(checkpoint)
            for page in range(-(-position // PAGE_TOKENS)):
                second.sequence.memory.load_page(page, pages[page])
            prefill_logits(first, model, TOKENS, [64, 128, 192, 250, position])
            assert going_on(second, position) == going_on(first, position), position
    with pytest.raises(ValueError, match="closed"):
        memory.save_page(0)


def test_only_a_model_without_recurrent_state_can_go_back_anywhere(model):
    with opened(model) as backend:
        expected = decode_logits(backend, model, TOKENS[:40])
        if backend.sequence.memory.checkpoint_bytes:
            for position in 32, 41:
                with pytest.raises(ValueError, match=f"from positions 33 to 40, not from {position}"):
                    backend.decode(embed(model, TOKENS, position, position + 1))
        start = 33 if backend.sequence.memory.checkpoint_bytes else 5
        assert decode_logits(backend, model, TOKENS[:40], start=start).tobytes() == expected[start:].tobytes()


@pytest.mark.parametrize(("family", "head_size"), [("granitemoe", 64), ("gpt-oss", 128), ("qwen4exp", 256)])
def test_an_int8_kv_cache_is_near_f16_and_the_same_however_it_is_run(family, head_size, tmp_path):
    model, tokens = load(write_tiny(tmp_path / "model.gguf", family, "F32", **SIZES, head_size=head_size)), TOKENS[:70]
    with opened(model) as backend:
        exact, f16_bytes = decode_logits(backend, model, tokens), backend.sequence.memory.page_bytes
    with opened(model, kv="int8", cpu_isa="scalar", pool_workers=1) as backend:
        expected = decode_logits(backend, model, tokens, rows=1)
        assert 0.53 < backend.sequence.memory.page_bytes / f16_bytes < 0.54
    assert 0 < mean_kl(exact, expected) < 5e-4
    for isa in native.supported_isas():
        with opened(model, kv="int8", cpu_isa=isa, pool_workers=2) as backend:
            assert prefill_logits(backend, model, tokens, [37]).tobytes() == expected[36].tobytes()
            assert decode_logits(backend, model, tokens, rows=5, start=37).tobytes() == expected[37:].tobytes()
