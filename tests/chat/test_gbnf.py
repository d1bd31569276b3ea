"""GBNF means what it means to llama.cpp: each grammar accepts exactly its language."""

import re
from itertools import product

import llguidance
import pytest

from greenroom.chat.gbnf import MAX_CHARACTERS, lark_rules
from greenroom.errors import UserError

BYTES = llguidance.LLTokenizer("byte")


def acceptor(gbnf):
    root, rules = lark_rules(gbnf)
    fresh = llguidance.LLMatcher(BYTES, "\n".join([f"start: {root}", *rules]), log_level=0)
    assert not fresh.is_error(), fresh.get_error()

    def accepts(text):
        matcher = fresh.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize("recursion", ["", '\nunused ::= "(" unused'])
@pytest.mark.parametrize(
    ("gbnf", "regex", "letters"),
    [
        ('root ::= word "a"\nword ::= [a-b]+', "[ab]+a", "abc"),
        ('root ::= start 1-b\nstart ::= "x" | "xyz"\n1-b ::= "yy"', "(x|xyz)yy", "xyz"),
        ('root ::= "ab"{2,} | "c"{0} | "c"{ 2, 3 } | "b"{3}', "(ab){2,}||c{2,3}|bbb", "abc"),
        ('root ::= ( # or "c"\n "a" | ) "#"?*  # b\r\n', "a?#*", "a#c"),
        ('root ::= . [^a\\n] "\n"?', "(?s:.)[^a\n]\n?", "a\né"),
        (r'root ::= "\u00e9\[\"" | [\xe9\U0001F600\]]+', r'é\["|[é😀\]]+', 'é["😀]'),
        (r"root ::= [a&&b^-] [/\\]", r"[a&b^-][/\\]", "&-^/\\"),
    ],
)
def test_a_grammar_accepts_what_its_regular_expression_does(gbnf, regex, letters, recursion):
    accepts = acceptor(gbnf + recursion)
    texts = ["".join(text) for length in range(9 - len(letters)) for text in product(letters, repeat=length)]
    expected = [text for text in texts if re.fullmatch(regex, text)]
    assert expected and list(filter(accepts, texts)) == expected


def test_rules_may_recurse_on_either_side():
    accepts = acceptor('root ::= root "+" term | term\nterm ::= [0-9]+ | "(" root ")"')
    assert all(map(accepts, ["1", "12+(3+(4))+5"])) and not any(map(accepts, ["", "1+", "(1", "1)"]))


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('start: "a"', "no 'name ::=' in line 1"),
        ('a ::= "a"', "no rule 'root'"),
        ("root ::= word", "no rule 'word'"),
        ('\nroot ::= "a', "string is not closed in line 2"),
        ("root ::= [a", "'[' is not closed"),
        ('root ::= ("a"', "'(' is not closed"),
        ('root ::= ("a"\nb ::= "b")', "'(' is not closed"),
        ('root ::= "a")', "')' is out of place"),
        ("root ::= *", "'*' is out of place"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= []", "empty"),
        (r'root ::= "\d"', r"\d is not a character"),
        (r'root ::= "\ud800"', "not a character"),
        ('root ::= "a"{3,2}', "not a range"),
        ('root ::= "a"{999999999}', "not a range"),
        ("root ::= <[1]>", "tokens are not supported"),
        pytest.param(" " * (MAX_CHARACTERS + 1), "more than 262,144", id="long"),
    ],
)
def test_a_mistake_is_named(gbnf, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        lark_rules(gbnf)
