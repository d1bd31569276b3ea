"""Conversion and the forward pass against transformers, and the files that must be refused."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

from greenroom import Engine
from greenroom.embeddings.embedder import Embedder
from greenroom.errors import EngineFault, UserError
from greenroom.hub.convert import convert_safetensors
from greenroom.hub.pull import pull_model
from greenroom.hub.resolve import ready_path
from greenroom.progress import silent
from greenroom.weights.gguf import GgufFile
from greenroom.weights.types import TYPES
from greenroom_app.state.models.listing import Group
from greenroom_app.state.models.scanner import scan_models
from tests.support.tiny import rewrite
from tests.support.tiny_bert import hidden_states, write_bert

TEXTS = ["", "Héllo World [SEP] 7 up", "x" * 30, "long text " * 50, " " * 5000 + "late", "y" * 3000 + " then"]


def load(path, **overrides):
    return closing(Embedder(GgufFile(path), {"pool_workers": 1, **overrides}))


@pytest.mark.parametrize(
    ("pooling", "lowercase", "pool"),
    [
        ("mean_tokens", True, lambda rows: rows.mean(0)),
        ("cls_token", False, lambda rows: rows[0]),
        ("lasttoken", True, lambda rows: rows[-1]),
    ],
)
def test_tokens_and_vectors_are_those_of_transformers(tmp_path, pooling, lowercase, pool):
    folder = write_bert(tmp_path / "bert", pooling, lowercase)
    with load(convert_safetensors(folder, tmp_path / "m.gguf", kind=TYPES["F32"])) as embedder:
        for text, (ids, rows) in zip(TEXTS, hidden_states(folder, TEXTS, 40), strict=True):
            assert embedder.tokens(text, truncate=True) == ids
            np.testing.assert_allclose(embedder.embed(ids), pool(rows), atol=5e-5)


def test_threads_and_instruction_sets_change_no_bit(tiny_bert):
    with load(tiny_bert, cpu_isa="scalar") as plain, load(tiny_bert, pool_workers=2) as fast:
        ids = plain.tokens("the same text " * 3, truncate=False)
        assert plain.embed(ids).tobytes() == fast.embed(ids).tobytes()


def test_the_context_is_the_trained_length_unless_it_is_set(tiny_bert):
    with load(tiny_bert) as usual, load(tiny_bert, max_context=48, expert_cache=5, device="cpu") as longer:
        assert len(usual.tokens("x" * 38, truncate=False)) == 40
        with pytest.raises(UserError, match=r"40 tokens.*--max-context 48"):
            usual.tokens("x" * 39, truncate=False)
        assert len(longer.tokens("x" * 60, truncate=True)) == 48
        assert (usual.notices, longer.notices[0].partition("ignores ")[2]) == ([], "--expert-cache.")
    with pytest.raises(UserError, match="48 tokens"):
        load(tiny_bert, max_context=49)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"bert.pooling_type": None}, {}, "pooling_type"),
        ({"bert.attention.causal": True}, {}, "causal"),
        ({"bert.attention.head_count": 5}, {}, "5 heads"),
        ({"bert.block_count": 1}, {}, r"blk\.1"),
        ({"tokenizer.ggml.model": "t5"}, {}, "not WordPiece"),
        ({"tokenizer.ggml.bos_token_id": 9999}, {}, "no cls token"),
        ({}, {"cls.output.weight": np.ones((1, 96))}, "reranker"),
        ({}, {"position_embd.weight": lambda rows: rows[:8]}, "shape"),
        ({}, {"blk.1.ffn_down.weight": np.zeros_like}, "not complete"),
    ],
)
def test_a_file_that_would_give_wrong_vectors_is_refused(tiny_bert, tmp_path, metadata, tensors, message):
    with pytest.raises(UserError, match=message):
        load(rewrite(tiny_bert, tmp_path / "m.gguf", metadata, tensors))


def test_values_that_are_not_finite_never_become_a_vector(tiny_bert, tmp_path):
    path = rewrite(tiny_bert, tmp_path / "m.gguf", tensors={"blk.1.ffn_up.bias": lambda values: values * np.nan})
    with load(path) as embedder, pytest.raises(EngineFault, match="not finite"):
        embedder.embed([2, 3])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modules.json", lambda old: [*old, {"type": "sentence_transformers.models.Dense"}], "Dense"),
        ("modules.json", lambda old: 5, "damaged"),
        ("1_Pooling/config.json", lambda old: old | {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling"),
        ("config.json", lambda old: old | {"hidden_act": "relu"}, "relu"),
        ("tokenizer.json", lambda old: old | {"model": {"type": "Unigram"}}, "not BERT's WordPiece"),
    ],
)
def test_a_folder_that_would_give_wrong_vectors_is_not_converted(bert_folder, tmp_path, name, change, message):
    path = shutil.copytree(bert_folder, tmp_path / "bert") / name
    path.write_text(json.dumps(change(json.loads(path.read_text())))) if change else path.unlink()
    with pytest.raises(UserError, match=message):
        convert_safetensors(tmp_path / "bert", tmp_path / "m.gguf")


def test_nothing_offers_it_for_a_chat(bert_folder, tiny_bert, tmp_path, monkeypatch):
    def listings():
        scan = scan_models(None, [str(bert_folder), str(tiny_bert)], tmp_path)
        return [(it.group, "is an embedding model" in it.reason) for it in scan.listings if "-bert" in it.choice.name]

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    assert listings() == [(Group.UNUSABLE, True)] * 2
    assert pull_model(str(bert_folder), silent).path == ready_path(str(bert_folder))
    assert listings() == [(Group.UNUSABLE, True)] * 3
    with pytest.raises(UserError, match="is an embedding model"):
        Engine.load(tiny_bert)
