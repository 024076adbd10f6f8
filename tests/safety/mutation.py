"""Damage a model and its inputs, mostly in ways that still parse."""

import contextlib

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

INTEGERS = [0, 1, 2, 3, 5, -1, -2, -7, 64, 1000, 10**5, 2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-42, 1e4, 1e10, 3e38, np.inf, -np.inf, np.nan]
TYPES = [np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, np.uint8, np.uint64, np.bool_]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


class Mutant:
    """`notes` says what was done."""

    def __init__(self, model, feed, rng):
        self.model, self.feed, self.rng, self.notes = onnx.ModelProto.FromString(model), dict(feed), rng, []
        kinds = [self.attribute] * 5 + [self.contents] * 4 + [self.shape] * 4 + [self.freeze, self.free] * 2
        kinds += [self.element_type, self.wiring, self.operator, self.opset, self.weight_header]
        for _ in range(rng.integers(1, 4)):
            with contextlib.suppress(LookupError):  # the model has nothing of that kind
                self.pick(kinds)()
        data = bytearray(self.model.SerializeToString())
        if rng.random() < 0.12:
            place = int(rng.integers(len(data)))
            data[place : self.pick([place + 1] * 5 + [len(data)])] = rng.bytes(1)
            self.notes.append(f"byte {place}")
        self.data = bytes(data)

    def pick(self, choices):
        choices = list(choices)
        return choices[self.rng.integers(max(len(choices), 1))]

    def node(self):
        graph = self.model.graph
        while (bodies := [a.g for n in graph.node for a in n.attribute if a.HasField("g")]) and self.pick([0, 1]):
            graph = self.pick(bodies)
        return self.pick(graph.node)

    def attribute(self):
        node = self.node()
        if onnx.defs.has(node.op_type, node.domain) and self.pick([0, 1]):
            name, formal = self.pick(sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes.items()))
            if name not in [given.name for given in node.attribute]:
                count = self.pick([1, 2, 2, 4]) * (formal.type.value == AttributeProto.INTS)
                node.attribute.add(name=name, type=formal.type.value, ints=[1] * count)
            attribute = next(given for given in node.attribute if given.name == name)
        else:
            attribute = self.pick(node.attribute)
        if attribute.type == AttributeProto.INT:
            attribute.i = self.pick(INTEGERS)
        elif attribute.type == AttributeProto.FLOAT:
            attribute.f = self.pick(FLOATS)
        elif attribute.type == AttributeProto.TENSOR and attribute.t.data_type:
            attribute.t.CopyFrom(numpy_helper.from_array(self.spoiled(numpy_helper.to_array(attribute.t))))
        elif attribute.type == AttributeProto.STRING:
            attribute.s = self.pick([b"", b"\xff", b"SAME_UPPER", b"reflect", b"cubic", attribute.s[1:]])
        else:
            items = attribute.ints or attribute.floats or attribute.strings
            place = self.pick(range(len(items)))
            if attribute.strings or self.rng.random() < 0.15:
                del items[place]
            else:
                items[place] = self.pick(INTEGERS if attribute.ints else FLOATS)
        self.notes.append(f"{node.op_type} {helper.printable_attribute(attribute)!r:.100}")

    def spoiled(self, array):
        array = array.copy()
        if array.size and array.dtype.kind in "iuf":
            value = np.array(self.pick(FLOATS if array.dtype.kind == "f" else INTEGERS))
            with np.errstate(all="ignore"):
                array.reshape(-1)[self.pick([slice(None), *[self.rng.integers(array.size)] * 2])] = value.astype(
                    array.dtype
                )
        return array

    def change(self, how):
        """Replace an input or a weight by `how` of it."""
        graph = self.model.graph
        inputs = [value for value in graph.input if isinstance(self.feed.get(value.name), np.ndarray)]
        chosen = self.pick([*inputs, *(x for x in graph.initializer if x.raw_data and x.name not in self.notes)])
        if isinstance(chosen, onnx.TensorProto):
            array = how(numpy_helper.to_array(chosen))
            chosen.CopyFrom(numpy_helper.from_array(array, chosen.name))
        else:
            array = self.feed[chosen.name] = how(self.feed[chosen.name])
            chosen.type.CopyFrom(
                helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
        self.notes.append(f"{chosen.name}: {array.dtype}{list(array.shape)} {array.ravel()[:8].tolist()!r:.100}")

    def contents(self):
        self.change(self.spoiled)

    def shape(self):
        def reshaped(array):
            shape, place = list(array.shape), self.rng.integers(array.ndim + 1)
            shape[place : place + self.pick([0, 1, 1, 1])] = self.pick([[], [0], [1], [2], [3], [17]])
            return np.resize(array, shape)

        self.change(reshaped)

    def element_type(self):
        with np.errstate(all="ignore"):
            self.change(lambda array: array.astype(self.pick(TYPES)) if array.dtype.kind in "biuf" else array)

    def freeze(self):
        """Make inputs weights."""
        graph = self.model.graph
        for value in list(graph.input)[self.pick([0, 1, 1]) :]:
            if isinstance(self.feed.get(value.name), np.ndarray):
                graph.initializer.append(numpy_helper.from_array(self.feed.pop(value.name), value.name))
                graph.input.remove(value)
                self.notes.append(f"froze {value.name}")

    def free(self):
        for value in self.model.graph.input:
            for dimension in value.type.tensor_type.shape.dim:
                dimension.dim_param = self.pick(["", "n"])
        self.notes.append("free sizes")

    def wiring(self):
        node = self.node()
        names = [name for other in self.model.graph.node for name in (*other.input, *other.output)]
        side = self.pick([node.input, node.input, node.output])
        place = self.rng.integers(len(side) + 1)
        side[:] = [*side[:place], *self.pick([[], [""], [self.pick(names)]]), *side[place + self.pick([0, 1]) :]]
        self.notes.append(f"{node.op_type} {list(node.input)} -> {list(node.output)}")

    def operator(self):
        node = self.node()
        node.op_type = self.pick(OPERATORS)
        del node.attribute[self.pick([0, len(node.attribute)]) :]
        self.notes.append(f"became {node.op_type}")

    def opset(self):
        self.pick(self.model.opset_import).version = version = self.pick([*range(1, 25), -1, 2**40])
        self.notes.append(f"opset {version}")

    def weight_header(self):
        tensor = self.pick(self.model.graph.initializer)
        if self.pick([0, 1]):
            tensor.data_type = self.pick(range(30))
        else:
            tensor.dims.append(self.pick(INTEGERS))
        self.notes.append(tensor.name)
