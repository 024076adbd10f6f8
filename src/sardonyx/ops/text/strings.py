"""Operators on strings, which are `str` objects in NumPy arrays."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...errors import require
from ...runtime.system.resources import require_memory
from ...symbolic.dtypes import BOOL, F32, I64, STRING
from ..ml.lookup import look_up, lookup_table, positions_table
from ..registry import op
from ..tracer import Tracer
from . import patterns

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def _texts(x: np.ndarray) -> list[str]:
    require(x.dtype == STRING, f"its input must be strings, not {x.dtype}")
    return x.ravel().tolist()


def _padded(rows: Sequence[list[str]], shape: Sequence[int], filler: str) -> tuple[np.ndarray, np.ndarray]:
    """Pad lists of strings into an array with a new last axis, and return it with their lengths."""
    lengths = np.fromiter(map(len, rows), I64).reshape(shape)
    table = np.full((*shape, lengths.max(initial=0)), filler, STRING)
    table[np.arange(table.shape[-1]) < lengths[..., None]] = np.fromiter(itertools.chain.from_iterable(rows), STRING)
    return table, lengths


@op("StringConcat", host=True)
def string_concat(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(a.dtype == b.dtype == STRING, f"its inputs must be strings, not {a.dtype} and {b.dtype}")
    return np.asarray(a + b, STRING)


@op("StringSplit", host=True)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """An empty string has no parts."""
    texts = _texts(x) if delimiter else map(str.strip, _texts(x))
    return _padded([text.split(delimiter or None, maxsplit) if text else [] for text in texts], x.shape, "")


@op("RegexFullMatch", host=True)
def regex_full_match(x: np.ndarray, *, pattern: str) -> np.ndarray:
    return np.fromiter(map(patterns.compiled(pattern).matches, _texts(x)), BOOL).reshape(x.shape)


@op("StringNormalizer", host=True)
def string_normalizer(
    x: np.ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> np.ndarray:
    """Case follows Unicode's rules, whatever the locale."""
    require(x.ndim > 0 and x.shape[:-1] in ((), (1,)), f"its input must have shape [C] or [1, C], not {list(x.shape)}")
    require(case_change_action in _CASE_CHANGES, f"{case_change_action!r} is not a change of case")
    key = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(key, stopwords))
    kept = [_CASE_CHANGES[case_change_action](text) for text in _texts(x) if key(text) not in dropped]
    return np.array(kept or [""], STRING, ndmin=x.ndim)


@op("Tokenizer", domain="com.microsoft", host=True)
def tokenizer(
    x: np.ndarray, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> np.ndarray:
    """Text pipelines that were converted from scikit-learn start with this operator."""
    require(bool(separators or tokenexp), "it needs either separators or tokenexp")
    shortest = max(mincharnum, 1)

    def pieces(text: str, separator: patterns.Pattern) -> Iterator[str]:
        place = 0
        for start, end in separator.spans(text, 1):
            yield text[place:start]
            place = max(end, start + 1)  # as in ONNX Runtime, an empty separator swallows a character
        yield text[place:]

    def tokens(text: str) -> list[str]:
        if list(separators) == [""] or (not separators and tokenexp == "."):
            parts = list(text)
        elif separators:
            parts = [text]
            for separator in map(patterns.compiled, separators):
                parts = [piece for part in parts for piece in pieces(part, separator) if len(piece) >= shortest]
        else:
            parts = [text[start:end] for start, end in patterns.compiled(tokenexp).spans(text, shortest)]
        return [part for part in parts if len(part) >= shortest]

    rows = [tokens(text) for text in _texts(x)]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, x.shape, pad_value)[0]


@op("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Any,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    tracer: Tracer,
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Any:
    require(mode in ("TF", "IDF", "TFIDF"), f"{mode!r} is not a mode")
    require(min(ngram_indexes, default=-1) >= 0, "it needs ngram_indexes, and none can be negative")
    pool = np.array(pool_strings, STRING) if pool_strings else np.array(pool_int64s, I64)
    words, numbered = np.unique(pool, return_inverse=True)
    columns, grams = np.array(ngram_indexes), {}
    for length, group in enumerate(np.split(numbered, ngram_counts)[1:], 1):
        count = len(group) // length
        require(len(group) % length == 0 and count <= len(columns), "its pool does not fit ngram_counts and indexes")
        if count and min_gram_length <= length <= max_gram_length:
            grams[length] = lookup_table(_as_keys(group.reshape(count, length)), columns[:count], -1)
        columns = columns[count:]
    require_memory(4 * max(ngram_indexes))
    scale = np.ones(max(ngram_indexes) + 1, F32)
    if weights and mode != "TF":
        require(len(weights) == len(ngram_indexes), "it needs one weight for each n-gram")
        scale[list(ngram_indexes)] = weights
    settings = {"grams": grams, "skips": max_skip_count, "scale": scale, "once": mode == "IDF"}
    return tracer.call(count_grams, [x], 1, words=positions_table(words), **settings)[0]


def _as_keys(grams: np.ndarray) -> np.ndarray:
    """View each run of word numbers along the last axis as one sortable element."""
    return np.ascontiguousarray(grams, I64).view(f"V{I64.itemsize * grams.shape[-1]}")[..., 0]


def count_grams(
    x: np.ndarray, *, words: dict[str, Any], grams: dict[int, Any], skips: int, scale: np.ndarray, once: bool
) -> np.ndarray:
    require(x.ndim <= 2, f"its input must have shape [C] or [N, C], not {list(x.shape)}")
    rows = np.atleast_2d(look_up(x, **words))
    require_memory(2 * len(rows) * scale.nbytes)
    counts = np.zeros((len(rows), len(scale)), F32)
    for length, table in grams.items():
        widest = 1 if length == 1 else min(skips + 1, (rows.shape[1] - 1) // (length - 1))
        for step in range(1, widest + 1 if rows.size else 0):
            windows = sliding_window_view(rows, (length - 1) * step + 1, axis=1)[..., ::step]
            columns = look_up(_as_keys(windows), **table)
            np.add.at(counts, (np.nonzero(columns >= 0)[0], columns[columns >= 0]), 1)
    return ((counts > 0 if once else counts) * scale).reshape(*x.shape[:-1], len(scale))
