"""Load a model, look at its ports, and run it. A new batch size needs no new compilation."""

import sardonyx
from examples import digits

session = sardonyx.InferenceSession(digits.model())  # or a path
for port in [*session.get_inputs(), *session.get_outputs()]:
    print(port.name, port.type, port.shape)

for count in 5, 3:
    [chances] = session.run(None, {"image": digits.images(count)})
    print("classes:", chances.argmax(1).tolist())
