"""If, Loop, Scan and SequenceMap. Each body is compiled once, and Python runs the loop around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import axis_of, require
from ..runtime.control import Orientation, run_batches, run_if, run_loop, run_map, run_scan, truth
from ..symbolic.dtypes import F32, I64
from ..tensors.tensor import Table, Tensor
from ..tensors.views import replaced
from .registry import op
from .tracer import Tracer


def shapes_of(values: Sequence[Any]) -> list[Sequence[Any] | None]:
    """Returns the shapes in the form that `Tracer.subgraph` takes."""
    return [value.shape if isinstance(value, Tensor) else None for value in values]


@op("If")
def if_(
    condition: Any, *, then_branch: ir.Graph, else_branch: ir.Graph, outputs: int, tracer: Tracer
) -> tuple[Any, ...]:
    branches = then_branch, else_branch
    require(all(len(graph.outputs) == outputs for graph in branches), "each branch must give all its outputs")
    require(not any(graph.inputs for graph in branches), "a branch cannot have inputs")
    if isinstance(condition, Table) or (isinstance(condition, Tensor) and condition.is_constant):
        # Sizes decide, so the branch joins the program.
        return tuple(tracer.inline(then_branch if truth(condition.cast(I64).value()) else else_branch, []))
    (then, then_reads), (otherwise, else_reads) = (tracer.subgraph(graph, []) for graph in branches)
    inputs = [condition, *then_reads, *else_reads]
    return tuple(tracer.call(run_if, inputs, outputs, then=then, otherwise=otherwise, split=len(then_reads)))


def _empty_stacks(values: Sequence[ir.Value]) -> list[np.ndarray]:
    """Returns the scan outputs of a loop with no iterations, which only the declared types can describe."""
    shapes = ([max(size, 0) if isinstance(size, int) else 0 for size in value.shape or ()] for value in values)
    dtypes = (value.dtype.numpy() if value.dtype else F32 for value in values)
    return [np.empty((0, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


@op("Loop")
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *state: Any, body: ir.Graph, tracer: Tracer
) -> tuple[Any, ...]:
    require(len(body.inputs) == 2 + len(state) <= 1 + len(body.outputs), "its body does not fit its carried values")
    # Some exporters declare the trip number and the condition as vectors of one element.
    shapes = [(1,) * len(value.shape or ()) for value in body.inputs[:2]]
    step, outer = tracer.subgraph(body, [*shapes, *shapes_of(state)])
    settings = {"shapes": shapes, "carried": len(state), "empty": _empty_stacks(body.outputs[1 + len(state) :])}
    inputs = [trips, condition, *state, *outer]
    return tuple(tracer.call(run_loop, inputs, len(body.outputs) - 1, step=step, **settings))


def _orientations(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[Orientation]:
    require({len(axes), len(directions)} <= {0, count}, "it needs one axis and one direction for each scanned value")
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _carried(inputs: Sequence[Any], body: ir.Graph, scanned: int) -> int:
    carried = len(inputs) - scanned
    fits = 0 <= carried <= len(body.outputs) and scanned > 0 and len(body.inputs) == len(inputs)
    require(fits and all(x is not None for x in inputs), "its body does not fit its inputs")
    return carried


@op("Scan", since=9)
def scan(
    *inputs: Any,
    body: ir.Graph,
    num_scan_inputs: int,
    tracer: Tracer,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    carried = _carried(inputs, body, num_scan_inputs)
    reading = _orientations(num_scan_inputs, scan_input_axes, scan_input_directions)
    writing = _orientations(len(body.outputs) - carried, scan_output_axes, scan_output_directions)
    row_shapes = [
        shape and replaced(shape, axis_of(axis, len(shape)))
        for shape, (axis, _) in zip(shapes_of(inputs[carried:]), reading, strict=True)
    ]
    step, outer = tracer.subgraph(body, [*shapes_of(inputs[:carried]), *row_shapes])
    settings = {"reading": reading, "writing": writing, "empty": _empty_stacks(body.outputs[carried:])}
    return tuple(tracer.call(run_scan, [*inputs, *outer], len(body.outputs), step=step, carried=carried, **settings))


@op("Scan", since=8)
def scan_of_batches(
    lengths: Tensor | None,
    *inputs: Any,
    body: ir.Graph,
    num_scan_inputs: int,
    tracer: Tracer,
    directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    carried = _carried(inputs, body, num_scan_inputs)
    step, outer = tracer.subgraph(body, [None] * len(inputs))
    empty = _empty_stacks(body.outputs[carried:])
    settings = {"carried": carried, "reading": _orientations(num_scan_inputs, (), directions), "empty": empty}
    return tuple(tracer.call(run_batches, [lengths, *inputs, *outer], len(body.outputs), step=step, **settings))


@op("SequenceMap")
def sequence_map(first: Any, *rest: Any, body: ir.Graph, tracer: Tracer) -> tuple[Any, ...]:
    inputs, results = [first, *rest], len(body.outputs)
    step, outer = tracer.subgraph(body, shapes_of(inputs))
    return tuple(tracer.call(run_map, [*inputs, *outer], results, step=step, mapped=len(inputs), results=results))
