"""The benchmark models' graphs in PyTorch, node by node: the baseline where ONNX Runtime has no GPU build."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def _conv(x, w, b=None, *, pads, strides, dilations, group, **_):
    if pads[:2] != pads[2:]:
        x, pads = functional.pad(x, (pads[1], pads[3], pads[0], pads[2])), [0, 0]
    return functional.conv2d(x, w, b, strides, pads[:2], dilations, group)


def _resize(x, _, scales, sizes=None, coordinate_transformation_mode="", *, mode):
    assert mode == "linear"
    sides = sizes[2:] if sizes else [int(n * scale) for n, scale in zip(x.shape[2:], scales[2:], strict=True)]
    return functional.interpolate(x, sides, mode="bilinear")


def _unsqueeze(x, axes):
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


_OPERATORS = {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "Relu")},
    **{name: getattr(torch, name.lower()) for name in ("Erf", "Exp", "Log", "Sqrt", "Sigmoid", "Tanh")},
    "BatchNormalization": lambda x, scale, shift, mean, spread: functional.batch_norm(x, mean, spread, scale, shift),
    "Cast": lambda x, to: x.to({onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.INT64: torch.int64}[to]),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Conv": _conv,
    "Gather": lambda x, indices, axis=0: x[indices],
    "Gemm": lambda x, w, b, transB: functional.linear(x, w, b),
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes, bool(keepdims)),
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Resize": _resize,
    "Shape": lambda x: torch.tensor(x.shape, device=x.device),
    "Slice": lambda x, starts, ends, axes=None: x[starts[0] : ends[0]],
    "Softmax": lambda x, axis: x.softmax(axis),
    "Split": lambda x, axis, split: x.split(split, axis),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
}
_TAKE_LISTS = "Reshape", "Resize", "Slice"  # after their first operand


def as_function(model: onnx.ModelProto, feed: dict[str, np.ndarray], device: str) -> Callable[[], list[torch.Tensor]]:
    """What depends only on weights and shapes is computed now. Results are dropped after their last use."""
    graph = model.graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | feed
    known = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    changing, steps = set(feed), []
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        attributes = {name: x.decode() if isinstance(x, bytes) else x for name, x in attributes.items()}
        names = list(node.input)
        for n in range(1, len(names)) if node.op_type in _TAKE_LISTS else ():
            known[f"{names[n]} listed"], names[n] = known[names[n]].tolist(), f"{names[n]} listed"
        step = _OPERATORS[node.op_type], names, attributes, list(node.output)
        _apply(known, *step)
        if node.op_type != "Shape" and changing.intersection(names):
            changing.update(node.output)
            steps.append(step)
    fixed = {name: value for name, value in known.items() if name in feed or name not in changing}
    last_uses = {name: number for number, (_, names, *_) in enumerate(steps) for name in names if name in changing}
    drops = [[name for name in set(step[1]) if last_uses.get(name) == number] for number, step in enumerate(steps)]
    wanted = [port.name for port in graph.output]

    def run() -> list[torch.Tensor]:
        values = dict(fixed)
        for step, dropped in zip(steps, drops, strict=True):
            _apply(values, *step)
            for name in dropped:
                del values[name]
        return [values[name] for name in wanted]

    return torch.inference_mode()(run)


def _apply(values: dict, function: Callable, inputs: list[str], attributes: dict, outputs: list[str]) -> None:
    result = function(*[values[name] for name in inputs], **attributes)
    values.update(zip(outputs, result if isinstance(result, tuple) else (result,), strict=True))


def eager_and_replayed(model: onnx.ModelProto, feed: dict[str, np.ndarray], fast: bool) -> Iterator[tuple]:
    """For each, a function that runs it and one that gives its outputs."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = fast
    run, graph = as_function(model, feed, "cuda"), torch.cuda.CUDAGraph()
    yield lambda: (run(), torch.cuda.synchronize()), lambda: [y.cpu().numpy() for y in run()]
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture must find everything initialised
        run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        outputs = run()
    yield lambda _weights=run: (graph.replay(), torch.cuda.synchronize()), lambda: [y.cpu().numpy() for y in outputs]
