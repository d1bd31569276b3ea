"""Seeded nonsense for the parsers, the grammars and the templates: `python -m tests.support.fuzzing TARGET COUNT`.

It runs under a cap on memory and CPU time, and any failure but a `UserError` ends it with a status.
"""

import json
import random
import re
import resource
import sys
from contextlib import suppress
from itertools import pairwise

from greenroom.chat.conversation import Conversation, Tool, call
from greenroom.chat.dialect import TAGS
from greenroom.chat.grammar import lazy_grammars, reply_grammar
from greenroom.chat.prompt import ChatFormat
from greenroom.errors import UserError
from greenroom.generation.grammar_check import GrammarChecker
from greenroom.generation.guided_decoding import GuideFactory
from tests.support.dialects import NAMES, Speaker
from tests.support.parsing import parse, parser_for

MEMORY_BYTES = 2 << 30
SYNTAXES = ["xml", "json", "list", "harmony"]
USER = {"role": "user", "content": "Go"}
FRAGMENTS = [
    *TAGS,
    *("<function=f>", "</function>", "<parameter=a>", "<parameter=b>", "</parameter>", "</param", "<", "</", "</a>"),
    *('{"name": "f", "arguments": {', '{"name": "f"', '"a": ', '{"', "\\ud83c", "1e999", "```", "\n", "\n", " "),
    *("<|start|>", "<|channel|>analysis", " to=functions.f", "<|message|>", "<|end|>", *'{}[],"`\\1語'),
]
ODD = [None, True, False, 0, -1, 1.5, 10**9, 10**30, "", "a", "\n/\\", [], {}, ["a", 1], "(", "^(a+)+$", "a{99999}"]
TYPES = ["string", "integer", "number", "array", "object", "null", ["string", "null"]]


def schema(rng, depth=3):
    if not depth or rng.random() < 0.05:
        return rng.choice([{"type": rng.choice(TYPES)}] * 9 + ODD[:3])

    def several():
        return [schema(rng, depth - 1) for _ in range(rng.randrange(4))]

    makers = {
        "type": lambda: rng.choice(TYPES),
        "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/$defs/b", "#/properties/a"]),
        "required": lambda: rng.sample("abc", rng.randrange(3)),
        **dict.fromkeys(
            ("properties", "$defs", "patternProperties"), lambda: dict(zip("abc", several(), strict=False))
        ),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), several),
        **dict.fromkeys(("items", "additionalProperties"), lambda: schema(rng, depth - 1)),
        **dict.fromkeys(("const", "enum", "pattern", "minItems", "maxLength", "multipleOf"), lambda: rng.choice(ODD)),
    }
    keys = ["properties"] * (depth == 3) + rng.sample(sorted(makers), rng.randint(1, 3))
    return {key: rng.choice(ODD) if rng.random() < 0.05 else makers[key]() for key in keys}


def tool(rng):
    return Tool("f", "", found if isinstance(found := schema(rng), dict) else {}, rng.random() < 0.3)


def parsers(rng, count):
    for number in range(count):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 24)))
        if number % 50 == 0:  # the same few again and again, which shows work that grows faster than the text
            text = text + (more := "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 4)))) * (20_000 // len(more))
        given, cut = (rng.choice(SYNTAXES), rng.choice(["thinking", "free", "answer"]), [tool(rng)]), number % 2
        pieces = parse(parser_for(*given), text, cut=cut)
        assert parse(parser_for(*given), text, [rng.randint(1, 9)], cut) == pieces, text
        for (_, arguments), (kind, _) in pairwise(pieces):
            assert kind != "call_end" or isinstance(json.loads(arguments.encode()), dict), text


def schemas(rng, count):
    speaker, grammars = Speaker("qwen3"), []
    for _ in range(count):
        offered, syntax = [tool(rng)], rng.choice(SYNTAXES)
        with suppress(UserError):
            grammars += lazy_grammars(offered, syntax, speaker.tokenizer).values()
            for asked in (Conversation([], offered, offered), Conversation([], schema=offered[0].parameters)):
                grammars.append(reply_grammar(asked, syntax, "answer", speaker.tokenizer))
    guides = GuideFactory(speaker.tokenizer, 320, speaker.chat.stop_tokens, TAGS)
    for batch in (grammars[at : at + 150] for at in range(0, len(grammars), 150)):
        with suppress(UserError):
            GrammarChecker().check(batch)
            for grammar in batch:
                with suppress(UserError):
                    guide = guides.guide(grammar)
                    for _ in range(40):
                        guide.accept(int(rng.choice(guide.allowed())))


def templates(rng, count):
    for _ in range(count):
        speaker = Speaker(rng.choice(NAMES))
        parts = re.split(r"(\{\{.*?\}\}|\{%-? *set .*?%\}|\b\d+\b)", speaker.template)
        for at in rng.sample(range(1, len(parts), 2), 2):
            same = [part for part in parts[1::2] if part.isdigit() == parts[at].isdigit()]
            parts[at] = rng.choice(["", parts[at] * 9, rng.choice(same), parts[at].replace("+", "* 9999999999 +")])
        chat = ChatFormat({"tokenizer.chat_template": "".join(parts)}, speaker.tokenizer)
        for _ in range(8):
            made = {"role": "assistant", "content": "", "tool_calls": [call("1", "f", {"a": rng.choice(ODD)})]}
            variables = {rng.choice(["documents", "controls", "builtin_tools", "range"]): rng.choice(ODD)}
            with suppress(UserError):
                messages = rng.choices([USER, made, {"role": "tool", "content": ""}], k=3)
                chat.prompt(Conversation(messages, [tool(rng)], variables=variables))


if __name__ == "__main__":
    target, count = sys.argv[1], int(sys.argv[2])
    seconds = 30 + count // 50
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    {"parsers": parsers, "schemas": schemas, "templates": templates}[target](random.Random(count), count)
