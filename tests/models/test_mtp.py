"""Which files give a model its MTP layer, and which are refused."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from greenroom.errors import UserError
from greenroom.models import has_mtp_layer, load_model
from greenroom.weights.gguf import GgufFile
from tests.support.feeding import load
from tests.support.tiny import write_tiny, write_tiny_mtp


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return write_tiny_mtp(tmp_path_factory.mktemp("mtp") / "mtp.gguf", {"": "Q4_K", "inject": "Q8_0"})


@pytest.fixture(scope="module")
def qwen36(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mtp") / "qwen36.gguf", "qwen35moe", mtp=True)


def changed(path, keys=None, renamed=None, added=None):
    """None removes a key, and a tensor that is renamed to it."""
    file = GgufFile(path)
    metadata = {key: value for key, value in {**file.metadata, **(keys or {})}.items() if value is not None}
    tensors = {(renamed or {}).get(name, name): tensor for name, tensor in file.tensors.items()} | (added or {})
    return SimpleNamespace(path=path, metadata=metadata, tensors={n: t for n, t in tensors.items() if n})


def bound(model):
    return sorted(tensor.name for tensor in (*model.mtp.dense_tensors(), *model.mtp.layer.moe.experts.matrices))


def test_an_mtp_file_binds_all_its_tensors_and_leaves_the_model_as_it_is(tiny_qwen, mtp):
    model, plain = load(tiny_qwen, mtp), load(tiny_qwen)
    assert bound(model) == sorted(GgufFile(mtp).tensors) and len(bound(model)) == 32
    assert (model.mtp.layer.moe.layer, model.mtp.path, model.mtp.attention.indexer.block_tokens) == (4, mtp, 4)
    assert [t.name for t in model.dense_tensors()] == [t.name for t in plain.dense_tensors()] and plain.mtp is None


def test_a_layer_inside_the_file_is_used_only_if_asked_for(qwen36, tiny_qwen, tiny_granite, mtp):
    file = GgufFile(qwen36)
    assert load(qwen36).mtp is None and len(load(qwen36).layers) == 4
    copies = {
        f"blk.4.nextn.{name}.weight": file.tensors["output.weight"] for name in ("embed_tokens", "shared_head_head")
    }
    for holder in file, changed(qwen36, added=copies):
        assert bound(load_model(holder, holder)) == sorted(name for name in file.tensors if name.startswith("blk.4."))
    found = [has_mtp_layer(GgufFile(path)) for path in (qwen36, mtp, tiny_qwen, tiny_granite)]
    assert found == [True, True, False, False]


def test_the_published_variations_bind_the_same_tensors(tiny_qwen, mtp):
    file, head = GgufFile(tiny_qwen), "blk.4.nextn.hc_head"
    older = {f"{head}_{part}.weight": f"output_hc_{part}.weight" for part in ("norm", "down", "up")}
    norm = {f"{head}_norm.weight": "blk.4.nextn.shared_head_norm.weight"}
    for variation in (
        changed(mtp, {"qwen4exp.attention.compress_ratios": np.int32([0, 0, 0, 4, 4])}),
        changed(mtp, {key: None for key in file.metadata if "ple." in key or key.startswith("tokenizer")}),
        changed(mtp, added={name: file.tensors[name] for name in ("token_embd.weight", "output.weight")}),
        changed(mtp, renamed=older),
        changed(mtp, renamed=norm),
        changed(mtp, renamed=older | norm),
    ):
        assert bound(load_model(file, variation)) == sorted(GgufFile(mtp).tensors)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qwen4exp.embedding_length": 512}, "another model: its embedding_length is 512, and that of .* is 256"),
        ({"qwen4exp.expert_count": 32}, "another model: its expert_count is 32"),
        ({"tokenizer.ggml.tokens": ["a"]}, "another model: its vocabulary is 1"),
        ({"qwen4exp.nextn_predict_layers": None}, "holds no MTP"),
        ({"qwen4exp.block_count": "five"}, "holds no MTP"),
        ({"general.architecture": "dflash"}, "holds no MTP"),
    ],
)
def test_keys_that_do_not_suit_the_model_are_refused(tiny_qwen, mtp, keys, message):
    with pytest.raises(UserError, match=message):
        load_model(GgufFile(tiny_qwen), changed(mtp, keys))


def test_other_files_are_refused(tiny_qwen, tiny_granite, qwen36, mtp, tmp_path):
    for model, other, message in (
        (tiny_qwen, tiny_qwen, "holds no MTP"),
        (tiny_granite, mtp, "granitemoe model, which has no MTP layer"),
        (tiny_qwen, qwen36, "another model: its architecture is qwen35moe"),
        (tiny_qwen, write_tiny_mtp(tmp_path / "later.gguf", layers=8), "its number of main layers is 8"),
    ):
        with pytest.raises(UserError, match=message):
            load(model, other)


def test_an_mtp_layer_with_a_missing_misshapen_or_unknown_tensor_is_refused(tiny_qwen, mtp):
    name = "blk.4.nextn.hnorm.weight"
    short = replace(GgufFile(mtp).tensors[name], shape=(256,))
    for damaged, message in (
        (changed(mtp, renamed={name: None}), "hnorm.weight is missing"),
        (changed(mtp, added={name: short}), "hnorm.weight has the shape"),
        (changed(mtp, added={"blk.4.nextn.gate.weight": short}), "nextn.gate.weight', which is not supported"),
    ):
        with pytest.raises(UserError, match=message):
            load_model(GgufFile(tiny_qwen), damaged)
