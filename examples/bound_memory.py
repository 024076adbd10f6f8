"""Have the kernels write to an array of your own."""

import numpy as np

import sardonyx
from examples import digits

session = sardonyx.InferenceSession(digits.model())
chances = np.empty((5, 10), np.float32)

binding = session.io_binding()
binding.bind_cpu_input("image", digits.images(5))
binding.bind_output("chances", "cpu", 0, np.float32, chances.shape, chances.ctypes.data)
session.run_with_iobinding(binding)
print("classes:", chances.argmax(1).tolist())
