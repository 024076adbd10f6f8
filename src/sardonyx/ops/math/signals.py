"""Fourier transforms, and the windows and filter banks that go with them."""

import numpy as np

from ...errors import axis_of, require
from ...graph.tensors import dtype_of
from ...runtime.system.resources import require_memory
from ...symbolic.dtypes import F32, F64
from ..operands import item
from ..registry import forwards, op

_SHORT_FRAME = 32


def _numbers(x: np.ndarray) -> np.ndarray:
    """Returns real or complex numbers from a last axis that holds their one or two parts."""
    require(x.shape[-1:] in ((1,), (2,)), f"the last axis of the shape {list(x.shape)} must have size 1 or 2")
    wide = np.ascontiguousarray(x, F64 if x.dtype == F64 else F32)
    return (wide.view(f"c{2 * wide.itemsize}") if x.shape[-1] == 2 else wide)[..., 0]


def _parts(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return y[..., None].view(y.real.dtype).astype(dtype, order="C", copy=False)


@op("DFT", since=17, host=True)
def dft_17(
    x: np.ndarray, length: np.ndarray | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> np.ndarray:
    signal, axis = _numbers(x), axis_of(axis, x.ndim)
    require(axis < signal.ndim, "the last axis holds the parts of each number, and cannot be transformed")
    if onesided:
        kind = "an inverse one-sided transform needs complex" if inverse else "a one-sided transform needs real"
        require(np.iscomplexobj(signal) == bool(inverse), f"{kind} input")
    size = signal.shape[axis]
    points = (2 * (size - 1) if onesided and inverse else size) if length is None else item(length, "the length")
    require(points > 0, f"the length must be positive, not {points}")
    require_memory(2 * signal.nbytes // max(size, 1) * points * 2)  # complex numbers, and NumPy's working copy
    forward, backward = (np.fft.rfft, np.fft.irfft) if onesided else (np.fft.fft, np.fft.ifft)
    return _parts((backward if inverse else forward)(signal, points, axis), x.dtype)


@op("DFT", since=20, host=True)
@forwards(dft_17)
def dft(
    x: np.ndarray, length: np.ndarray | None = None, axis: np.ndarray | None = None, **attributes: int
) -> np.ndarray:
    return dft_17(x, length, axis=-2 if axis is None else item(axis, "the axis"), **attributes)


@op("STFT", since=17, host=True)
def stft(
    x: np.ndarray,
    frame_step: np.ndarray,
    window: np.ndarray | None = None,
    frame_length: np.ndarray | None = None,
    *,
    onesided: int = 1,
) -> np.ndarray:
    require(x.ndim in (2, 3), f"the signal must have shape [batch, length, 1 or 2], not {list(x.shape)}")
    signal, step = _numbers(x if x.ndim == 3 else x[..., None]), item(frame_step, "the frame step")
    default = signal.shape[1] if window is None else window.size
    length = default if frame_length is None else item(frame_length, "the frame length")
    require(step > 0, f"the frame step must be positive, not {step}")
    require(0 < length <= signal.shape[1], f"frames of length {length} do not fit a signal of length {signal.shape[1]}")
    require(window is None or window.shape == (length,), f"the window must have shape [{length}], like a frame")
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, axis=1)[:, ::step]
    require_memory(4 * frames.nbytes)
    frames = frames if window is None else frames * window.astype(frames.real.dtype)
    if length <= _SHORT_FRAME:
        # Vocoders take a bin's phase as atan(imaginary / real). Over a steady frame an FFT cancels to exactly 0 / 0,
        # where plain sums leave a trace of rounding, as ONNX Runtime's transform does.
        turns = np.outer(np.arange(length // 2 + 1 if onesided else length), np.arange(length)) / length
        spectra = np.einsum("bfn,kn->bfk", frames, np.exp(-2j * np.pi * turns))
    else:
        spectra = np.fft.rfft(frames) if onesided and not np.iscomplexobj(frames) else np.fft.fft(frames)
    return _parts(spectra[..., : length // 2 + 1] if onesided else spectra, x.dtype)


def _cosine_window(size: np.ndarray, periodic: int, output_datatype: int, *weights: float) -> np.ndarray:
    """Returns a generalised cosine window, whose `weights` multiply the harmonics from 0 up."""
    count = item(size, "the size")
    require(count >= 0, f"the size cannot be negative, but is {count}")
    require_memory(8 * count * (1 + 2 * len(weights)))
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    return (np.cos(np.outer(angles, range(len(weights)))) @ weights).astype(dtype_of(output_datatype))


@op("HannWindow", since=17, host=True)
def hann_window(size: np.ndarray, *, periodic: int = 1, output_datatype: int = 1) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@op("HammingWindow", since=17, host=True)
def hamming_window_17(size: np.ndarray, *, periodic: int = 1, output_datatype: int = 1) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, 25 / 46, -21 / 46)


@op("HammingWindow", since=29, host=True)
def hamming_window(
    size: np.ndarray, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@op("BlackmanWindow", since=17, host=True)
def blackman_window(size: np.ndarray, *, periodic: int = 1, output_datatype: int = 1) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@op("MelWeightMatrix", since=17, host=True)
def mel_weight_matrix(
    num_mel_bins: np.ndarray,
    dft_length: np.ndarray,
    sample_rate: np.ndarray,
    lower_edge_hertz: np.ndarray,
    upper_edge_hertz: np.ndarray,
    *,
    output_datatype: int = 1,
) -> np.ndarray:
    bands, length, rate, lowest, highest = (
        item(x, "each input") for x in (num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    require(bands >= 0 and length >= 0 and rate > 0, "the sizes cannot be negative, and the rate must be positive")
    require_memory(8 * 4 * (length // 2 + 1) * (bands + 2))
    bins = np.arange(length // 2 + 1)[:, None]
    require(
        all(0 <= (length + 1) * edge / rate < bins.size for edge in (lowest, highest)),
        f"the edges {lowest} and {highest} must lie between 0 and half the sample rate",
    )
    # Even steps in mel are even steps in this logarithm, whatever its base and scale.
    steps = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(steps) // rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, np.where((left < bins) & (bins < right), slopes, 0))
    return weights.astype(dtype_of(output_datatype))
