"""One operator as a function of NumPy arrays."""

from dataclasses import dataclass

import numpy as np
from support import make_model, node, oracle, session


@dataclass
class Weight:
    """An argument that the model holds as a constant. A list or a plain number is one too."""

    array: np.ndarray


class Operator:
    """Its first call builds a session, which later calls share. Every size is symbolic unless `free` says otherwise."""

    def __init__(self, op_type, outputs=1, opset=29, free=True, **attributes):
        self._op_type, self._attributes = op_type, attributes
        domains = {attributes["domain"]: 1} if "domain" in attributes else None
        self._options = {"outputs": [f"y{n}" for n in range(outputs)], "opset": opset, "free": free, "domains": domains}
        self._session = None

    def __call__(self, *arguments):
        model, feeds = self._model(arguments)
        self._session = self._session or session(model)
        return _unpacked(self._session.run(None, feeds))

    def oracle(self, *arguments):
        return _unpacked(oracle(*self._model(arguments)))

    def _model(self, arguments):
        named = {f"x{n}": argument for n, argument in enumerate(arguments) if argument is not None}
        feeds = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
        weights = {name: x.array if isinstance(x, Weight) else x for name, x in named.items() if name not in feeds}
        inputs = " ".join("_" if argument is None else f"x{n}" for n, argument in enumerate(arguments))
        only = node(self._op_type, inputs, " ".join(self._options["outputs"]), **self._attributes)
        return make_model([only], feeds, weights, **self._options), feeds


def _unpacked(results):
    return results[0] if len(results) == 1 else results


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wide = np.float32 if expected.dtype.name == "bfloat16" else expected.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


def sample(rng, shape, dtype=np.float32):
    """Small whole numbers in any type, so that sums are exact and ties are common."""
    numbers = np.asarray(rng.integers(0 if np.dtype(dtype).kind in "ub" else -9, 10, shape))
    if dtype is object:
        return numbers.astype(str).astype(object)
    return np.asarray(numbers > 4 if dtype is bool else numbers).astype(dtype)
