"""`from greenroom import Engine`, as a script uses it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom import Engine, UserError
from greenroom.chat.tokenizer import Tokenizer
from greenroom.hub.demo import REPLY
from greenroom.weights.gguf import GgufFile
from tests.support.commands import greenroom_json
from tests.support.dialects import header
from tests.support.scripted import ScriptedBackend
from tests.support.tiny import rewrite, write_tiny

SMALL = {"device": "cpu", "max_context": 256, "pool_workers": 1}
THINKING = "{{ messages[-1].content }}<think>{% if enable_thinking is false %}</think>{% endif %}"


@pytest.fixture(scope="module")
def engine():
    with Engine.load("demo", **SMALL) as engine:
        yield engine


def test_the_manuals_example_runs_and_ends_even_if_nothing_is_closed():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace('"granite"', '"demo", device="cpu"')
    code += "left = Engine.load('demo', device='cpu', expert_cache=16).stream('Hi'); next(left)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert (child.returncode, child.stderr) == (0, "")
    assert len(child.stdout) > 100 and REPLY.startswith(child.stdout)


def test_a_reply_is_the_one_that_the_command_gives(tiny_qwen):
    flags = "--device", "cpu", "--max-tokens", 12, "--temperature", 1.5, "--seed", 7
    expected = greenroom_json("generate", tiny_qwen, "--prompt", "Hi", *flags)
    stages = []
    with Engine.load(tiny_qwen, progress=lambda stage, *_: stages.append(stage), expert_cache=4, **SMALL) as engine:
        assert (engine.settings.max_context, engine.settings.expert_cache, bool(stages)) == (256, 4, True)
        for prompt in "Hi", [{"role": "user", "content": "Hi"}]:
            reply = engine.stream(prompt, max_tokens=12, temperature=1.5, seed=7)
            list(reply)
            assert reply.token_ids == expected["token_ids"]


def test_a_reply_comes_as_it_is_read_and_says_why_it_ended(engine):
    reply = engine.stream("Hi", temperature=0)
    first = next(reply)
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == (first, 1, None)
    assert first + "".join(reply) == reply.text == REPLY
    assert reply.finish_reason == "stop"
    cut, stopped = {"max_tokens": 2}, {"stop": ", and"}
    for options, text, reason in (cut, "I am Greenroom's", "length"), (stopped, "I am Greenroom's demo model", "stop"):
        reply = engine.stream("Hi", temperature=0, **options)
        assert ("".join(reply).strip(), reply.finish_reason) == (text, reason)


def test_a_reply_that_a_later_one_ended_does_not_pass_for_whole(engine):
    first, second = (engine.stream("Hi", temperature=0) for _ in range(2))
    with pytest.raises(UserError, match="ended by a later one"):
        list(first)
    assert (first.finish_reason, "".join(second)) == (None, REPLY)


def test_reasoning_is_kept_apart_from_the_answer(tmp_path, monkeypatch):
    path = rewrite(write_tiny(tmp_path / "a.gguf", "qwen4exp", vocab=320), tmp_path / "b.gguf", header(THINKING))
    tokenizer = Tokenizer(GgufFile(path).metadata)
    backend = ScriptedBackend(monkeypatch, [*tokenizer.encode("Hm.</think>Yes, 世界"), min(tokenizer.stop_tokens)])
    with Engine.load(path, **SMALL) as engine:
        reply = engine.stream("Well?")
        assert ("".join(reply), reply.reasoning) == ("Yes, 世界", "Hm.")
        backend.script = [*tokenizer.encode("No"), min(tokenizer.stop_tokens)]
        assert "".join(engine.stream("Well?", reasoning_effort="none")) == "No"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        (None, {}, "Give a string"),
        ([5, 6], {}, "Message 0 is 5"),
        ([{"role": "robot", "content": "Hi"}], {}, "robot"),
        ("x" * 300, {}, "context holds 256"),
        ("Hi", {"top_p": 2}, "top_p"),
        ("Hi", {"max_tokens": 0}, "at least 1"),
        ("Hi", {"stop": [""]}, "stop cannot"),
        ("Hi", {"reasoning_effort": "lots"}, "lots"),
    ],
)
def test_bad_input_is_refused_at_once_and_leaves_the_running_reply_alone(engine, prompt, options, message):
    running = engine.stream("Hi", temperature=0, max_tokens=2)
    with pytest.raises(UserError, match=message):
        engine.stream(prompt, **options)
    assert "".join(running).strip() == "I am Greenroom's"


def test_a_misspelt_setting_is_refused_before_the_model_is_looked_for():
    with pytest.raises(UserError, match="no setting called 'context'"):
        Engine.load("missing.gguf", context=256)


def test_a_closed_engine_says_so():
    with Engine.load("demo", **SMALL) as engine:
        engine.close()
    with pytest.raises(UserError, match="closed"):
        engine.stream("Hi")
