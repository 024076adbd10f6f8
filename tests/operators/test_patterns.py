"""RegexFullMatch and Tokenizer against ONNX Runtime, which runs RE2 itself."""

import numpy as np
import pytest
from support import make_model, node, oracle, run, session

from sardonyx.errors import InvalidGraph
from sardonyx.ops.text import patterns

TEXTS = np.array(
    ["inn in", "café 12 über", "a\nb\n", "", "K\u212a ſS", "İıiI", "ßẞss", "σςΣ", "a{,2}", "x\vy ٣", "a&&b]-.", "aab"],  # noqa: RUF001
    object,
)
PATTERNS = [
    *("in|inn", "a+?b??", "(a|ab)(c|bcd)?", "(?U)a+", r"\w+", r"\S+", r"\d*", r"\b\w", ".", ".+", "(?s).+", "a{2}b|a"),
    *(r"\p{L}+", r"\PL+", r"\p{^Ll}+", r"\p{Greek}+", r"[\pN\p{Lu}]+", r"[^\W\d]+", "[[:^alpha:][:upper:]]+", r"\pC"),
    *("(?i)k+", "(?i)[^s]+", "(?i)i+", "(?i)ß+", r"(?i)\x{3c3}+", r"(?i)\W+", "a(?i)A|S", "(?i:k)(?-i)s|A"),
    *("^.", ".$", "(?m)^.", "(?m).$", r".\z", "a{,2}", r"\Qa{,\E2.", r"\141+", "[a&&b]+", "[]-]+", "(?P<n>a)(?<m>b)"),
]


def tokenizer(**attributes):
    return node("Tokenizer", "x", domain="com.microsoft", **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes)


def check(operator, x=TEXTS):
    model = make_model([operator], {"x": x}, domains={"com.microsoft": 1})
    np.testing.assert_array_equal(session(model).run(None, {"x": x})[0], oracle(model, {"x": x})[0], strict=True)


@pytest.fixture(params=["library", "automaton"])
def engine(request, monkeypatch):
    if request.param == "automaton":
        monkeypatch.setattr(patterns, "_timeout", lambda _: 0)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_mean_what_they_do_to_re2(pattern):
    check(node("RegexFullMatch", "x", pattern=pattern), np.array([*TEXTS, *set("".join(TEXTS))], object))
    check(tokenizer(tokenexp=pattern, mark=1))
    check(tokenizer(separators=[pattern]))


@pytest.mark.parametrize(
    "attributes",
    [
        {"separators": [""], "mark": 1},
        {"tokenexp": "z", "mark": 1},
        {"tokenexp": "aa|ab.|a&&|&b.", "mincharnum": 3},
        {"separators": [" ", "n|b"], "mincharnum": 2},
    ],
)
def test_tokenizer_settings(attributes):
    check(tokenizer(**attributes))


@pytest.mark.parametrize("pattern", ["(a|aa)+$", "(a|a)*[bc]", "(a|aa)+", "((a{1,3}){2,}|a)*!?"])
def test_patterns_that_would_backtrack_for_ever(pattern):
    x = np.array(["a" * 200 + "!", "a" * 200], object)
    check(node("RegexFullMatch", "x", pattern=pattern), x)
    check(tokenizer(tokenexp=pattern), x)


@pytest.mark.parametrize(
    "pattern",
    ["(", "a)", "[a", "*", "a**", r"(a)\1", "(?=a)", r"\Z", r"\p{Nothing}", "[b-a]", "(a{99}){99}", "(" * 999],
)
def test_what_re2_refuses_is_refused(pattern):
    with pytest.raises(InvalidGraph, match=r"regular expression .* cannot be read"):
        run([node("RegexFullMatch", "x", pattern=pattern)], {"x": TEXTS})
