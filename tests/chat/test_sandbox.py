"""A template from a file is a stranger's program: it must end soon, in little memory, whatever it says."""

import tracemalloc

import pytest

from greenroom.chat import sandbox
from greenroom.chat.prompt import ChatFormat
from greenroom.chat.template import ChatTemplate
from greenroom.chat.tokenizer import Tokenizer
from greenroom.errors import UserError
from tests.support.dialects import NAMES, header, real_template

USER = {"role": "user", "content": "Hi"}
LONG = "{% set long = 'a' * 1000000 %}"
# A tuple that takes a few bytes, and has 2^60 leaves.
TREE = "{% set n = namespace(a=(), b=()) %}{% for _ in range(60) %}{% set n.a = (n.a, n.a) %}{% set n.b = (n.b, n.b) %}"
TREE += "{% endfor %}"


def doubling(step):
    return f"{{% set n = namespace(s='ab') %}}{{% for _ in range(60) %}}{step}{{% endfor %}}"


ENDLESS = [
    "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
]
GREEDY = [
    "{{ 'a' * 99999999999 }}",
    "{{ 99999999999 * [1] }}",
    "{{ 9 ** 99999999999 }}",
    "{{ '%99999999999d' % 1 }}",
    "{{ '%99999999999d' is odd }}",
    "{{ '{:99999999999}'.format(1) }}",
    "{{ 'a'.ljust(99999999999) }}",
    "{{ 'a' | center(99999999999) }}",
    "{{ 'a' | indent(99999999999) }}",
    "{{ [1] | tojson(indent=99999999999) }}",
    "{{ lipsum(99999999999) }}",
    "{{ strftime_now('%999999999Y') }}",
    "{% set n = namespace(x=9) %}{% for _ in range(60) %}{% set n.x = n.x * n.x %}{% endfor %}",
    doubling("{% set n.s = n.s + n.s %}"),
    doubling("{% set n.s = n.s ~ n.s %}"),
    doubling("{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}"),
    doubling("{% set n.s = [n.s] | tojson %}"),
    LONG + "{% for _ in range(99999) %}{{ long }}{% endfor %}",
    LONG + "{% set n = namespace(x=0) %}{% for _ in range(99999) %}{% set n.x = (n.x, long[1:]) %}{% endfor %}",
    LONG + "{{ long.replace('a', long) }}",
    LONG + "{{ long | replace('a', long) }}",
    LONG + "{{ range(99999) | join(long) }}",
    LONG + "{{ long.join(long) }}",
    LONG + "{{ range(999) | map(attribute='x', default=long) | sort }}",
    *(TREE + use for use in ("{{ n.a }}", "{{ n.a | tojson }}", "{{ n.a == n.b }}", "{{ n.a in {} }}")),
    *(TREE + use for use in ("{{ {}[n.a] }}", "{{ {n.a: 1} | length }}", "{{ n.a is lower }}", "{{ {}.get(n.a) }}")),
    "x" * (sandbox.MAX_SOURCE + 1),
]


@pytest.mark.parametrize("source", ENDLESS)
def test_a_template_that_would_not_end_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"ran for more than 0\.05 seconds"):
        ChatTemplate(source).render([USER])


def test_a_stopped_template_is_not_tried_again_on_the_way_to_a_prompt(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    keys, runs, run = header(ENDLESS[0]), [], sandbox.Sandbox.run
    monkeypatch.setattr(sandbox.Sandbox, "run", lambda *arguments: runs.append(1) or run(*arguments))
    with pytest.raises(UserError, match="ran for more than"):
        ChatFormat(keys, Tokenizer(keys)).encode([USER])
    assert len(runs) == 1


@pytest.mark.parametrize("source", GREEDY, ids=lambda source: source[-50:])
def test_a_template_that_would_fill_the_memory_is_stopped(source, monkeypatch):
    if source.startswith(TREE):  # tracing makes the walk to the real limit slow
        monkeypatch.setattr(sandbox, "MAX_VALUE", 2**17)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"too (large|long|much memory)|limit is|not available|No filter|undef"):
            ChatTemplate(source).render([USER])
        assert tracemalloc.get_traced_memory()[1] < 2 * sandbox.MAX_TOTAL
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", NAMES)
def test_published_templates_have_room_for_a_long_conversation(name):
    call = {"type": "function", "function": {"name": "read", "arguments": {"path": "a.py"}}}
    turn = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "line\n" * 8000}]
    assert len(ChatTemplate(real_template(name)).render([USER, *turn * 200])) > 200 * 40_000


def test_the_marks_for_training_print_their_body():
    assert ChatTemplate("a {%- generation %}b{% endgeneration -%} c").render([USER]) == "abc"
