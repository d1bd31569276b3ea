"""`/tokenize`, `/detokenize` and `/infill`, as llama.cpp's clients and editor plug-ins use them."""

import json
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from greenroom.chat.infill import Snippet, infill_prompt
from greenroom.chat.tokenizer import Tokenizer
from greenroom.hub.convert_tokenizer import CONTROL
from tests.support.commands import wait_until
from tests.support.dialects import header
from tests.support.serving import server_thread
from tests.support.tiny import rewrite, write_tiny

KEYS = header("") | {"tokenizer.ggml.add_bos_token": True}
for token, name in enumerate(["fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep"], 300):
    KEYS["tokenizer.ggml.tokens"][token], KEYS["tokenizer.ggml.token_type"][token] = f"<|{name}|>", CONTROL
TOKENIZER = Tokenizer(KEYS)
CURSOR = {"input_prefix": "def f():\n", "prompt": "  ", "input_suffix": "\nf()"}


def spelt(ids):
    return b"".join(map(TOKENIZER.piece, ids)).decode().removeprefix(TOKENIZER.named_text("bos"))


@pytest.fixture
def coder(tmp_path, backend):
    backend.script = [*TOKENIZER.encode("a\n  b\nc"), TOKENIZER.special("<|file_sep|>")]
    file = rewrite(write_tiny(tmp_path / "a.gguf", "granitemoe", vocab=320), tmp_path / "b.gguf", KEYS)
    with server_thread(file) as server:
        wait_until(lambda: server.ask("/health")[0] == 200)
        yield server


def test_tokens_and_back_without_the_engine(coder, backend):
    def tokens(content, **fields):
        return coder.ask("/tokenize", {"content": content, **fields})[1]["tokens"]

    text = "é<|file_sep|>"
    assert [each["piece"] for each in tokens(text, with_pieces=True)] == [[0xC3], [0xA9], "<|file_sep|>"]
    assert tokens(text, add_special=True) == [KEYS["tokenizer.ggml.bos_token_id"], *tokens(text)]
    assert len(tokens(text, parse_special=False)) == len(text.encode()) and tokens("") == []
    for ids in (tokens(text), tokens(text, parse_special=False)):
        assert coder.ask("/detokenize", {"tokens": ids}) == (200, {"content": text})
    for route, body, named in [
        ("/tokenize", {}, "'content'"),
        ("/tokenize", {"content": "x" * (2**21 + 1)}, "at most 2,097,152"),
        ("/detokenize", {"tokens": [-1]}, "0 to 319"),
        ("/detokenize", {"tokens": [320]}, "0 to 319"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
        ("/infill", {"input_prefix": ""}, "'input_suffix' is missing"),
    ]:
        status, answer = coder.ask(route, body)
        assert status == 400 and named in answer["error"]["message"]
    assert backend.calls == []


def test_the_prompt_has_other_files_first_and_no_special_token_from_the_text():
    prompt = infill_prompt(TOKENIZER, "<|file_sep|>", "z", [Snippet("a.py", "A"), Snippet("b.py", "B")], 256, 16)
    files = "<|repo_name|>project\n<|file_sep|>a.py\nA<|file_sep|>b.py\nB<|file_sep|>untitled\n"
    assert spelt(prompt.ids) == f"{files}<|fim_prefix|><|file_sep|><|fim_suffix|>z<|fim_middle|>"
    assert prompt.ids.count(TOKENIZER.special("<|file_sep|>")) == 3 and not prompt.truncated


def test_what_does_not_fit_is_cut_far_from_the_cursor():
    prompt = infill_prompt(TOKENIZER, "x" * 10**6 + "abcdef", "ghijkl" * 10**6, [Snippet("a", "A")], 14, 2)
    assert (spelt(prompt.ids), prompt.truncated) == ("<|fim_prefix|>abcdef<|fim_suffix|>gh<|fim_middle|>", True)
    prompt = infill_prompt(TOKENIZER, "p", "s", [Snippet("old", "o" * 20), Snippet("new", "n" * 20)], 64, 8)
    assert "new" in spelt(prompt.ids) and "old" not in spelt(prompt.ids) and prompt.truncated


def test_infill_whole_streamed_and_in_several_choices(coder):
    whole = coder.ask("/infill", CURSOR)[1]
    assert (whole["content"], whole["stop_type"], whole["tokens_evaluated"]) == ("a\n  b\nc", "eos", 19)
    assert whole["timings"]["predicted_n"] == 8 and whole["timings"]["prompt_per_second"] > 0
    with closing(coder.send("/infill", CURSOR | {"stream": True, "stop": ["b"]})) as connection:
        events = [json.loads(line.removeprefix(b"data: ")) for line in connection.getresponse() if line.strip()]
    assert "".join(event["content"] for event in events) == "a\n  "
    assert [event["stop"] for event in events[-2:]] == [False, True] and events[-1]["stopping_word"] == "b"
    several = coder.ask("/infill", CURSOR | {"n_cmpl": 2, "n_predict": 1, "n_probs": 1})[1]
    assert [(it["index"], it["content"], it["stop_type"]) for it in several] == [(0, "a", "limit"), (1, "a", "limit")]
    assert several[0]["completion_probabilities"][0]["token"] == "a"


def test_what_llama_vim_sends(coder, backend, monkeypatch):
    asked = CURSOR | {"samplers": ["top_k", "infill"], "response_fields": ["content", "timings/prompt_n", "stop/no"]}
    with closing(coder.send("/infill", asked | {"n_indent": 2})) as connection:
        assert connection.getresponse().read() == rb'{"content":"a\n  b\n","timings/prompt_n":19}'
    backend.calls.clear()
    assert coder.ask("/infill", asked | {"n_predict": 0})[1]["content"] == "" and backend.calls
    monkeypatch.setattr("greenroom.chat.line_limits.time", SimpleNamespace(monotonic=count().__next__))  # a token: 1 s
    assert coder.ask("/infill", asked | {"t_max_predict_ms": 2500})[1]["content"] == "a\n  b\n"
