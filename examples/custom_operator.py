"""Define an operator of your own, which is compiled and fused with its neighbours."""

import numpy as np
import onnx

import sardonyx
from sardonyx.custom import CompiledOperator, elementwise, select

model = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21, "my.domain" : 1]>
shrink (float[n] x) => (float[n] y) {
    doubled = Add(x, x)
    y = my.domain.Shrink <limit = 3.0> (doubled)
}
""")


def shrink(x, *, limit=1.0):
    return elementwise(lambda v: select(abs(v) < limit, 0, v), x)


options = sardonyx.SessionOptions()
options.register_custom_operator(CompiledOperator("my.domain", "Shrink", shrink))
session = sardonyx.InferenceSession(model.SerializeToString(), options)
[y] = session.run(None, {"x": np.float32([-2, -1, 0, 1, 2])})
print("y:", y.tolist())
