"""Whole models with stored results: those of the onnx package, and a corpus from ONNX Runtime's tests if at hand."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import sardonyx
from bench.race import relative_error

DATA = Path(onnx.__file__).parent / "backend/test/data"
CORPUS = Path(__file__).parents[3] / "shared/corpus"


def read(path, kind):
    if kind.startswith("seq"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


def results(folder):
    """Pairs of an actual and an expected tensor."""
    session = sardonyx.InferenceSession(folder / "model.onnx")
    for data in sorted(folder.glob("test_data_set_*")):
        feed = {port.name: read(data / f"input_{n}.pb", port.type) for n, port in enumerate(session.get_inputs())}
        for n, (port, actual) in enumerate(zip(session.get_outputs(), session.run(None, feed), strict=True)):
            expected = read(data / f"output_{n}.pb", port.type)
            yield from zip(actual, expected, strict=True) if isinstance(expected, list) else [(actual, expected)]


@pytest.mark.parametrize("folder", sorted(path.parent for path in DATA.glob("*/*/model.onnx")), ids=lambda f: f.name)
def test_model_of_the_onnx_package(folder):
    for actual, expected in results(folder):
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist()
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7, strict=True)


@pytest.mark.parametrize("path", sorted(DATA.glob("light/*.onnx")), ids=lambda path: path.stem)
def test_light_model(path):
    """Real architectures whose weights are all one value. Their input is a ramp."""
    session = sardonyx.InferenceSession(path)
    [port] = session.get_inputs()
    count = np.prod(port.shape)
    [actual] = session.run(None, {port.name: (np.arange(count).reshape(port.shape) / count).astype(np.float32)})
    expected = read(path.with_name(f"{path.stem}_output_0.pb"), "tensor")
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7, strict=True)


def is_coarse(model):
    """Whether it casts, quantises or uses 16-bit floats."""
    text = onnx.printer.to_text(model.graph)
    return any(word in text for word in ("Cast", "Quant", "QLinear", "QGemm", "QAttention", "NBits", "float16"))


@pytest.mark.skipif(not CORPUS.exists(), reason="the corpus is not beside this checkout")
@pytest.mark.parametrize("folder", sorted(CORPUS.glob("*/")) or [CORPUS], ids=lambda folder: folder.name)
def test_corpus(folder):
    if folder.name == "transform-dropout_ratio":
        pytest.skip("its stored outputs are one draw of an unseeded Dropout in training mode")
    tolerance = 1e-2 if is_coarse(onnx.load(folder / "model.onnx", load_external_data=False)) else 1e-4
    for actual, expected in results(folder):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist()
            continue
        finite = np.isfinite(expected.astype(np.float64))
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        assert relative_error(actual[finite], expected[finite]) <= tolerance
