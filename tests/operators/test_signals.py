import numpy as np
import pytest
from single_node import Operator, assert_same
from support import assert_close, node, normal, run

from sardonyx.errors import InvalidArgument


@pytest.mark.parametrize("length", [None, 5, 12])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 0, 1)])
def test_dft_against_its_sum(rng, length, parts, inverse, onesided):
    x, points = rng.standard_normal((2, 7, 3, parts)), length or 7
    signal = (x @ np.array([1, 1j])[:parts])[:, :points]
    turns = np.outer(np.arange(points // 2 + 1 if onesided else points), np.arange(signal.shape[1])) / points
    y = np.einsum(
        "kn,anb->akb", np.exp(2j * np.pi * turns) / points if inverse else np.exp(-2j * np.pi * turns), signal
    )
    actual = Operator("DFT", inverse=inverse, onesided=onesided)(x, length, -3)
    assert_close(actual, np.stack([y.real, y.imag], -1), 1e-13)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 2e-3)])
def test_a_one_sided_transform_inverts(rng, dtype, tolerance):
    x = normal(rng, 2, 9, 1).astype(dtype)
    y = Operator("DFT", opset=17, onesided=1, inverse=1)(Operator("DFT", opset=17, onesided=1)(x), 9)
    assert y.dtype == dtype
    assert_close(y, x, tolerance)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_stft(rng, parts, onesided):
    x, window = normal(rng, 2, 50, parts), normal(rng, 9)
    signal = x @ np.array([1, 1j])[:parts]
    y = np.stack([np.fft.fft(signal[:, start : start + 9] * window) for start in range(0, 42, 4)], 1)
    assert_close(
        Operator("STFT", onesided=onesided)(x, 4, window), np.stack([y.real, y.imag], -1)[:, :, : 5 if onesided else 9]
    )


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "message"),
    [
        ("DFT", (2, 4, 3), [], "size 1 or 2"),
        ("DFT", (2, 4, 1), [0], "positive"),
        ("DFT", (2, 4, 1), [4, -1], "cannot be transformed"),
        ("STFT", (1, 8, 1), [0, None, 4], "positive"),
        ("STFT", (1, 8, 1), [1, None, 9], "do not fit"),
        ("STFT", (1, 8, 1), [1, np.ones(3, np.float32), 4], "window"),
    ],
)
def test_errors(rng, name, shape, arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        Operator(name)(normal(rng, *shape), *arguments)


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(name, periodic):
    window = Operator(name, opset=17, periodic=periodic)
    for size in map(np.array, (2, 9, 400)):
        np.testing.assert_allclose(window(size), window.oracle(size), atol=1e-6)


@pytest.mark.parametrize("sizes", [(80, 400, 16000), (8, 15, 16000), (40, 1024, 22050)])
def test_mel_weight_matrix(sizes):
    mel, arguments = Operator("MelWeightMatrix", opset=17), (*sizes, np.float32(20), np.float32(7600))
    assert_same(mel(*arguments), mel.oracle(*arguments))


def test_a_steady_frame_has_a_phase_in_every_bin():
    """A vocoder's atan(imaginary / real) must not meet 0 / 0 where ONNX Runtime's does not."""
    x = np.repeat(np.linspace(0.01, 0.1, 200, dtype=np.float32), 20).reshape(200, 20, 1)
    hann = np.float32(0.5 - 0.5 * np.cos(np.arange(20) * np.pi / 10))
    [y] = run([node("STFT", "x step window")], {"x": x}, {"step": 5, "window": hann})
    assert np.abs(y).max(-1).all()
    np.testing.assert_allclose(y[:, 0, :, 0], np.fft.rfft(x[..., 0].astype(np.float64) * hann).real, atol=1e-6)
