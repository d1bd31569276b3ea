"""What quantised models really write gives the intended call or plain text, and never other arguments."""

import json
import random
import re

import pytest

from greenroom.chat.conversation import Tool
from greenroom.chat.tool_calls import HELD_CHARACTERS
from tests.support.parsing import parse, parser_for

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
NOTE = {"title": TEXT, "body": TEXT, "priority": NUMBER, "place": {"type": "object"}, "remark": TEXT}
PARCEL = [
    {"properties": {"by": {"const": "weight"}, "value": NUMBER}, "required": ["by", "value"]},
    {"properties": {"by": {"const": "label"}, "value": TEXT, "label": TEXT}, "required": ["by"]},
]
TOOLS = [
    Tool("save_note", "", {"type": "object", "properties": NOTE, "required": ["title", "body"]}),
    Tool("find_parcel", "", {"type": "object", "oneOf": PARCEL}),
]
TEXTS = [
    "Seeds",
    "Sow in May.\n\n  Then wait",
    "007",
    "a < b",
    "<body>\n</body>",
    '"語" {x}]',
    "",
    "x\n" * HELD_CHARACTERS + ".",
]
SEEDS = {"title": "Seeds", "body": "Sow in May."}


def parts(syntax, name, arguments):
    """A well-formed call. Every second part, from the first on, is a tag or a bracket."""
    if syntax == "xml":
        found = ["<tool_call>", "\n", f"<function={name}>", "\n"]
        for key, value in arguments.items():
            raw = value if isinstance(value, str) else json.dumps(value)
            found += [f"<parameter={key}>", f"\n{raw}\n", "</parameter>", "\n"]
        return [*found, "</function>", "\n", "</tool_call>", ""]
    if syntax == "harmony":
        text = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"
    else:
        text = json.dumps({"name": name, "arguments": arguments})
        text = f"<|tool_call|>[{text}]" if syntax == "list" else f"<tool_call>\n{text}\n</tool_call>"
    found = []
    for piece in re.findall(r'"(?:\\.|[^"])*"|<[^>]*>|.', text, re.DOTALL):
        if piece[0] in "<{}[]":
            found += [piece, ""]
        else:
            found[-1] += piece
    return found


def written(syntax, arguments=SEEDS, name="save_note"):
    return "".join(parts(syntax, name, arguments))


def outcome(syntax, reply, opening="answer", cuts=(), cut=False, tools=TOOLS):
    """The text, and the calls that a client could run."""
    parser = parser_for(syntax, opening, tools)
    pieces, calls = parse(parser, reply, cuts, cut), []
    for at, (kind, text) in enumerate(pieces):
        if kind == "call" and ("call_end", "") in pieces[at + 2 : at + 3]:
            calls.append((text, json.loads(pieces[at + 1][1])))
        elif kind == "call":
            assert parser.broken and len(pieces[at + 1][1]) > HELD_CHARACTERS
            with pytest.raises(ValueError):
                json.loads(pieces[at + 1][1])
    return "".join(text for kind, text in pieces if kind == "text") or "…" * parser.broken, calls


@pytest.mark.parametrize("syntax", ["xml", "json", "list", "harmony"])
def test_a_damaged_call_is_the_intended_one_or_text(syntax):
    rng, repaired, trials = random.Random(0), 0, 400
    for _ in range(trials):
        extras = {"priority": 2, "place": {"row": 1, "bed": {"x": 2}}, "remark": rng.choice(TEXTS[:-1])}
        given = [("title", rng.choice(TEXTS[:-1])), ("body", rng.choices(TEXTS, [9] * 7 + [2])[0])]
        given += rng.sample(sorted(extras.items()), rng.randrange(4))
        arguments = dict(rng.sample(given, len(given)))
        damaged = parts(syntax, "save_note", arguments)
        at = rng.randrange(0, len(damaged), 2)
        tag, following = damaged[at : at + 2]
        stub = tag[: rng.randrange(len(tag))] if syntax != "harmony" else ""
        damaged[at : at + 2] = rng.choice(
            [
                ("", following),
                ("", following.removeprefix("\n")),
                (tag * 2, following),
                (f"{tag}\n{tag}", following),
                (stub, following),
                (tag.replace("er>", "ers>").replace("function>", "fucntion>"), following),
            ]
        )
        opening = "free" if syntax == "harmony" else rng.choice(["answer", "thinking"])
        reply = "Hm.\n\n" * (opening == "thinking") + "".join(damaged)
        text, calls = outcome(syntax, reply, opening)
        assert calls in ([], [("save_note", arguments)]), reply
        assert calls or text or opening == "thinking", reply
        cuts = [rng.randint(1, 9) for _ in range(4)]
        assert outcome(syntax, reply, opening, cuts) == (text, calls), reply
        repaired += bool(calls)
    assert repaired > trials * (0.6 if syntax == "xml" else 0.25)


@pytest.mark.parametrize("syntax", ["xml", "json", "list", "harmony"])
def test_a_reply_that_its_limit_cuts_has_the_whole_call_or_none(syntax):
    arguments = {**SEEDS, "priority": 25}
    reply = written(syntax, arguments)
    for length in range(len(reply)):
        assert outcome(syntax, reply[:length], "free", cut=True)[1] in ([], [("save_note", arguments)])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Seeds\n</parameter>\n", "Seeds\n"),
        ("Seeds\n</parameter>", "Seeds\n</title>"),
        ("Seeds\n</parameter>", "Seeds\n</parameter>\n</parameter>"),
        ("<parameter=body>", "<parameter=body"),
        ("<parameter=body>", "<paramter=body>"),
        ("May.\n</parameter>", "May.\n</parameters>"),
        ("May.\n</parameter>", "May.\n</parameter"),
        ("</function>", "</function>\n</function>"),
        ("<function=save_note>", "<function=save_note"),
        ("<parameter=body>", "<parameter=body> "),
        ("<parameter=body>", "</function>\n<parameter=body>"),
        ("<tool_call>\n", ""),
        ("\n", ""),
    ],
)
def test_the_usual_slips_are_repaired(old, new):
    reply = "I will.\n\n" + written("xml").replace(old, new)
    assert outcome("xml", reply) == ("I will.", [("save_note", SEEDS)])


@pytest.mark.parametrize("syntax", ["xml", "json", "list", "harmony"])
def test_a_bracket_that_is_lost_or_doubled_gives_no_other_arguments(syntax):
    arguments = {"title": "Seeds", "priority": 2, "body": "Sow in May."}
    whole = parts(syntax, "save_note", arguments)
    for at in range(0, len(whole), 2):
        for sign in re.finditer("[</>=]", whole[at]):
            for times in (0, 2):
                tag = whole[at][: sign.start()] + sign[0] * times + whole[at][sign.end() :]
                reply = "".join([*whole[:at], tag, *whole[at + 1 :]])
                assert outcome(syntax, reply, "free")[1] in ([], [("save_note", arguments)]), reply


@pytest.mark.parametrize(
    "ending",
    [
        "\n<parameter=unknown>\n1\n</parameter>",
        "\n<parameter=Remark>R</parameter>",
        '\n<parameter name="remark">\nR\n</parameter>',
        "<parameter=remark>\nR\n</parameter>",
        "\n<parameter=body>\nSow in June.\n</parameter>",
        "\n</parameter=body>",
        "\n</parameter >",
        "\n</value>",
        "\n</pa\n\nR\n</parameter>",
        "\n<parameter=\n1\n</parameter>",
        "\n</tool_call>\n<tool_call>\n<function=find_parcel>",
        "\n</parameter>\n<priority>\n1\n</parameter>",
        "\r\n</parameter>\n<parameter=remark>\r\nR\r\n</parameter>",
        "\n" + written("xml").removesuffix("\n</function>\n</tool_call>"),
    ],
)
def test_a_value_swallows_neither_a_damaged_tag_nor_the_next_call(ending):
    reply = written("xml").replace("May.\n</parameter>", f"May.{ending}")
    assert outcome("xml", reply) == outcome("xml", reply, cuts=[1]) == (reply, [])


@pytest.mark.parametrize("tags", ["<tool_call>\n%s\n</tool_call>", "<|tool_call|>[%s]"])
@pytest.mark.parametrize(
    "rest",
    [
        ', "arguments": {"title": "T"} "body": "B"}}',
        ', "arguments": {"title": "T"}}},\n "body": "B"}}',
        ', "arguments": {"body": "echo "}" done"}}',
        ', "arguments": {"body": "awk {{print "}} file"}}',
        '}, "arguments": {"title": "T"}}',
        ', "parameters": {"title": "T"}, "arguments": {}}',
    ],
)
def test_json_that_seems_to_end_early_is_no_call_with_a_part_of_its_arguments(tags, rest):
    reply = tags % f'{{"name": "save_note"{rest}'
    assert outcome("json" if "\n" in tags else "list", reply) == (reply, [])


@pytest.mark.parametrize(
    "body",
    [
        "Use <parameter=priority> here",
        "<parameter=other>\n1\n</parameter>\n<parameter=more>\n2\n</parameter>",
        '<parameter name="a">\n  1\n</parameter>',
        "<parameter>1</parameter>",
        "A line of\n</parameter>\ncloses it",
        "<function=",
        "\n</function>",
        "Like so:\n" + written("xml") + "\nor so:\n" + written("json") + "\n",
    ],
)
def test_a_value_may_hold_the_syntax_of_calls(body):
    arguments = {"title": "T", "body": body, "remark": "R"}
    assert outcome("xml", written("xml", arguments)) == ("", [("save_note", arguments)])


@pytest.mark.parametrize("syntax", ["xml", "json", "list"])
def test_a_call_without_its_opening_tag_needs_an_offered_tool_and_no_fence(syntax):
    bare = re.sub(r"^<\|?tool_call\|?>\n?", "", written(syntax))
    assert outcome(syntax, bare) == ("", [("save_note", SEEDS)])
    for text in (f"```\n{bare}\n```", bare.replace("save_note", "other")):
        assert outcome(syntax, text) == (text, [])


@pytest.mark.parametrize("syntax", ["xml", "json"])
def test_a_call_in_reasoning_counts_only_at_the_end_of_the_turn(syntax):
    reply, call = f"Hm.\n\n{written(syntax)}", ("save_note", SEEDS)
    assert outcome(syntax, reply, "thinking") == outcome(syntax, f"{reply}\n</think>\n", "thinking") == ("", [call])
    assert outcome(syntax, f"{reply}\n{written(syntax)}", "thinking") == ("", [call, call])
    assert outcome(syntax, f"{reply}\nOr not.", "thinking") == outcome(syntax, reply, "thinking", cut=True) == ("", [])
    rehearsed = f"{reply[: reply.index('Seeds')]}\n</think>\n\n{written(syntax)}"
    assert outcome(syntax, rehearsed, "thinking") == ("", [call])


def test_prose_that_looks_like_the_start_of_a_call_is_text_and_spoils_no_call():
    prose = 'Use <function=save_note> on an Array<{"name": "x"}>.'
    assert outcome("xml", f"{prose}\n\n{written('xml')}") == (prose, [("save_note", SEEDS)])


def test_granite_lists_several_calls_and_shows_no_stray_bracket():
    one = json.dumps({"name": "save_note", "arguments": SEEDS})
    assert outcome("list", f"<|tool_call|>[{one}, {one}]}}]") == ("", [("save_note", SEEDS)] * 2)


def test_harmony_takes_an_offered_tool_without_its_namespace():
    reply = written("harmony").replace("functions.", "")
    assert outcome("harmony", reply, "free") == ("", [("save_note", SEEDS)])
    assert outcome("harmony", reply.replace("save_note", "python"), "free") == ("", [])


@pytest.mark.parametrize(
    "arguments",
    [{"by": "label", "label": "5512"}, {"value": "5512", "by": "label"}, {"value": 5512, "by": "weight"}],
)
def test_values_get_the_types_of_the_branch_that_the_model_chose(arguments):
    assert outcome("xml", written("xml", arguments, "find_parcel")) == ("", [("find_parcel", arguments)])
