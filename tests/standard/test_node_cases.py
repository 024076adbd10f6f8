"""Every operator case of the onnx package."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from sardonyx import backend

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases()}

EXCUSED = {
    **{
        f"test_bernoulli{kind}{form}": "it depends on NumPy's random stream"
        for kind in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "it counts padding, but has none",
}


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def assert_same(actual, expected, rtol, atol):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, rtol, atol)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "OUS":
        assert actual.shape == expected.shape
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.name == "bfloat16":  # as onnx's own runner allows: two units in the last place
            rtol = max(rtol, 2**-6)
        wide = expected.dtype if expected.dtype.kind in "biuc" else np.float64
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol, atol)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    if name in EXCUSED:
        pytest.skip(EXCUSED[name])
    case = CASES[name]
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_same(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case.rtol, case.atol)
