"""Run code that was written for ONNX Runtime. The alias must come before the first import of it."""

import sardonyx
from examples import digits

sardonyx.alias_onnxruntime()

import onnxruntime  # noqa: E402

session = onnxruntime.InferenceSession(digits.model(), providers=["CPUExecutionProvider"])
[chances] = session.run(None, {"image": digits.images(5)})
print("engine:", type(session).__module__)
print("classes:", chances.argmax(1).tolist())
