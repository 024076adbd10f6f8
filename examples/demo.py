"""Run one model on Sardonyx and on ONNX Runtime, with the same lines of code."""

import os
import statistics
import timeit

import numpy as np

import sardonyx
from bench.standins import super_resolution

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

model = super_resolution().SerializeToString()
image = np.random.default_rng(0).random((1, 1, 224, 224), np.float32)


def measure(ort):
    session = ort.InferenceSession(model)
    [output] = session.run(None, {"input": image})
    seconds = statistics.median(timeit.repeat(lambda: session.run(None, {"input": image}), number=1, repeat=30))
    print(f"{ort.__name__:12} {seconds * 1e3:6.1f} ms")
    return output, seconds


(ours, our_seconds), (theirs, their_seconds) = measure(sardonyx), measure(onnxruntime)
error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
print(f"{their_seconds / our_seconds:.1f} times as fast, with a relative difference of {error:.0e}")
