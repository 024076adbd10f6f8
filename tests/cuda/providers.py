"""Run a model on both providers."""

import numpy as np
from support import assert_close, session

import sardonyx

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def on_gpu(model, device_id=0, **options):
    """Without tuning, unless the options ask for it: the interpreter would take long over it."""
    options = sardonyx.SessionOptions(**{"use_deterministic_compute": True} | options)
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return sardonyx.InferenceSession(source, options, [(CUDA, {"device_id": device_id})])


def assert_agrees(model, *feeds, tolerance=1e-5, on_cpu=(), **options):
    """The kinds of kernel that the last feed ran on the GPU. The CPU may run only the kinds `on_cpu`."""
    gpu, cpu = on_gpu(model, **options), session(model, threads=1)
    for feed in feeds:
        timings = []
        outputs = gpu._InferenceSession__runner.run(feed, timings)
        for actual, expected in zip(outputs, cpu.run(None, feed), strict=True):
            assert actual.dtype == expected.dtype
            if actual.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected, strict=True)
            else:
                assert_close(actual, expected.astype(np.float64), tolerance)
    assert {timing.label.split()[0] for timing in timings if not timing.on_device} == set(on_cpu)
    return [timing.label.split()[0] for timing in timings if timing.on_device]
