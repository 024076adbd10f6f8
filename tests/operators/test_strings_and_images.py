import io
import sys

import numpy as np
import pytest
from PIL import Image
from support import make_model, node, oracle, run, session

from sardonyx.errors import InvalidArgument, Unsupported


def texts(*items):
    return np.array(items, object)


def check(op_type, feed, outputs="y", **attributes):
    nodes = [node(op_type, " ".join(feed), outputs, **attributes)]
    model = make_model(nodes, feed, outputs=outputs.split(), free=True, domains={"com.microsoft": 1})
    for pair in zip(session(model).run(None, feed), oracle(model, feed), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_concatenation_broadcasts():
    check("StringConcat", {"a": texts(["é"], [""]), "b": texts("x", "猫 ", "")})
    check("StringConcat", {"a": np.array("a", object), "b": np.array("b", object)})


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"delimiter": ", "}, {"delimiter": " ", "maxsplit": 2}])
def test_split(attributes):
    check("StringSplit", {"x": texts([" a  b, c ", "d"], ["e, , f", ""], ["  ", "g hé"])}, "y n", **attributes)


@pytest.mark.parametrize("pattern", [r"\w+", r"[[:alpha:]]+\d?", r"(?i)a.\z", r"[^[:digit:] ]*", r"\[:a:\]", "a|ab"])
def test_patterns_have_their_re2_meaning(pattern):
    check("RegexFullMatch", {"x": texts("ab", "Ab1", "é", "", "a\n", "[:a:]", "٣")}, pattern=pattern)


def test_normalizer():
    normalizer = node("StringNormalizer", "x", case_change_action="UPPER", stopwords=["the", "É"])
    assert run([normalizer], {"x": texts(["The", "the cat", "é", "", "ü"])})[0].tolist() == [["THE CAT", "", "Ü"]]
    with pytest.raises(InvalidArgument, match=r"\[C\] or \[1, C\]"):
        run([normalizer], {"x": texts(["a"], ["b"])})


@pytest.mark.parametrize("rule", [{"tokenexp": "[a-z]+"}, {"separators": [" ", "[,;]"]}])
def test_tokenizer(rule):
    settings = {"domain": "com.microsoft", "mark": 1, "mincharnum": 2, "pad_value": "#"}
    check("Tokenizer", {"x": texts("to be, or;not a", "", "be")}, **settings, **rule)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(30,), (4, 25), (3, 2), (0,)])
def test_n_grams(mode, shape, rng):
    check(
        "TfIdfVectorizer",
        {"x": rng.integers(0, 4, shape, np.int32)},
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_int64s=[2, 0, 0, 1, 2, 2, 1, 0, 2, 0, 0, 0],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[3, 1, 0, 5, 2, 4],
        weights=[0.5, 1.0, 2.0, 4.0, 8.0, 16.0],
    )


def decode(data, **attributes):
    return run([node("ImageDecoder", "x", **attributes)], {"x": np.frombuffer(data, np.uint8)}, free=True)[0]


def test_images(rng):
    pixels, file = rng.integers(0, 256, (50, 70, 4), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    np.testing.assert_array_equal(decode(file.getvalue(), pixel_format="BGR"), pixels[..., 2::-1], strict=True)
    assert decode(file.getvalue(), pixel_format="Grayscale").shape == (50, 70, 1)
    assert decode(file.getvalue()[:200]).shape == decode(b"not an image").shape == (0, 0, 3)


def test_without_pillow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(Unsupported, match=r"sardonyx\[images\]"):
        decode(b"anything")
