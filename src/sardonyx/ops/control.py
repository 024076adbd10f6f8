"""If, Loop, Scan and SequenceMap. Each body is compiled once, and Python goes round the loop."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..plan.dtypes import BOOL, F32, I64
from ..plan.expr import require
from ..plan.tensor import Table, Tensor
from ..plan.views import axis_of, replaced
from ..runtime.interpreter import for_native_code
from .registry import op
from .tracer import Subprogram, Tracer

Orientation = tuple[int, int]  # the axis that is scanned, and whether backwards


def shapes_of(values: Sequence[Any]) -> list[Sequence[Any] | None]:
    """In the form that a `Tracer` takes for a subprogram's arguments."""
    return [value.shape if isinstance(value, Tensor) else None for value in values]


def _only(x: Any, meaning: str) -> Any:
    require(isinstance(x, np.ndarray) and x.size == 1, f"{meaning} must be a tensor of one element")
    return x.item()


def _truth(condition: Any) -> bool:
    return bool(_only(condition, "a condition"))


@op("If")
def if_(
    condition: Any, *, then_branch: ir.Graph, else_branch: ir.Graph, outputs: int, tracer: Tracer
) -> tuple[Any, ...]:
    branches = then_branch, else_branch
    require(all(len(graph.outputs) == outputs for graph in branches), "each branch must give all its outputs")
    require(not any(graph.inputs for graph in branches), "a branch cannot have inputs")
    if isinstance(condition, Table) or (isinstance(condition, Tensor) and condition.is_constant):
        # Sizes decide, so the branch joins the program.
        return tuple(tracer.inline(then_branch if _truth(condition.cast(I64).value()) else else_branch, []))
    (then, then_reads), (otherwise, else_reads) = (tracer.subgraph(graph, []) for graph in branches)
    inputs = [condition, *then_reads, *else_reads]
    return tuple(tracer.call(run_if, inputs, outputs, then=then, otherwise=otherwise, split=len(then_reads)))


def run_if(condition: np.ndarray, *outer: Any, then: Subprogram, otherwise: Subprogram, split: int) -> tuple[Any, ...]:
    return tuple(then(outer[:split]) if _truth(condition) else otherwise(outer[split:]))


def _empty_stacks(values: Sequence[ir.Value]) -> list[np.ndarray]:
    """The scan outputs of a loop that never runs, for which only the declared types can speak."""
    shapes = ([max(size, 0) if isinstance(size, int) else 0 for size in value.shape or ()] for value in values)
    dtypes = (value.dtype.numpy() if value.dtype else F32 for value in values)
    return [np.empty((0, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _stacked(rows: list[list[Any]], empty: Sequence[np.ndarray]) -> list[np.ndarray]:
    columns = list(zip(*rows, strict=True))
    for column in columns:
        require(all(isinstance(x, np.ndarray) for x in column), "a scan output must be a tensor")
        shapes = [list(shape) for shape in dict.fromkeys(x.shape for x in column)]
        require(len(shapes) == 1, f"a scan output changes its shape from {shapes[0]} to {shapes[-1]}")
    return [np.stack(column) for column in columns] if rows else list(empty)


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


def run_loop(
    trips: np.ndarray | None,
    condition: np.ndarray | None,
    *values: Any,
    step: Subprogram,
    shapes: Sequence[tuple[int, ...]],
    carried: int,
    empty: Sequence[np.ndarray],
) -> tuple[Any, ...]:
    state, outer, rows = values[:carried], values[carried:], []
    true = np.ones(shapes[1], BOOL)
    going = true if condition is None else condition
    for trip in itertools.count() if trips is None else range(int(_only(trips, "a trip count"))):
        if not _truth(going):
            break
        going, *results = step([np.array(trip, I64, ndmin=len(shapes[0])), true, *state, *outer])
        state = tuple(results[:carried])
        if empty:
            rows.append(results[carried:])
    return (*state, *_stacked(rows, empty))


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


def run_scan(
    *values: Any,
    step: Subprogram,
    carried: int,
    reading: Sequence[Orientation],
    writing: Sequence[Orientation],
    empty: Sequence[np.ndarray] = (),
) -> tuple[Any, ...]:
    """`step` takes the state, a row of each scanned value and the rest, and gives the state and a row of each stack."""
    state, outer, rows = values[:carried], values[carried + len(reading) :], []
    scanned = [
        for_native_code(np.moveaxis(x, axis_of(axis, x.ndim), 0))[:: -1 if backwards else 1]
        for x, (axis, backwards) in zip(values[carried:], reading, strict=False)
    ]
    lengths = [len(x) for x in scanned]
    require(len(set(lengths)) == 1, f"its scanned inputs differ in length: {lengths}")
    for position in range(lengths[0]):
        results = step([*state, *(x[position, ...] for x in scanned), *outer])
        state = tuple(results[:carried])
        rows.append(results[carried:])
    stacks = (
        np.moveaxis(y[:: -1 if backwards else 1], 0, axis_of(axis, y.ndim))
        for y, (axis, backwards) in zip(_stacked(rows, empty), writing, strict=True)
    )
    return (*state, *stacks)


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


def run_batches(
    lengths: np.ndarray | None,
    *values: Any,
    step: Subprogram,
    carried: int,
    reading: Sequence[Orientation],
    empty: Sequence[np.ndarray],
) -> tuple[Any, ...]:
    count, (batch, longest) = carried + len(reading), values[carried].shape[:2]
    lengths = np.full(batch, longest) if lengths is None else lengths
    require(all(x.shape[:1] == (batch,) for x in (lengths, *values[:count])), "its inputs differ in batch size")
    require(bool(((lengths >= 0) & (lengths <= longest)).all()), f"sequence lengths must lie between 0 and {longest}")
    rows = []
    for n, length in enumerate(lengths):
        inputs = [*(x[n, ...] for x in values[:carried]), *(x[n, :length] for x in values[carried:count])]
        writing = _orientations(len(empty), (), ())
        results = run_scan(
            *inputs, *values[count:], step=step, carried=carried, reading=reading, writing=writing, empty=empty
        )
        padded = (np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[carried:])
        rows.append([*results[:carried], *padded])
    nothing = (np.empty((0, longest, *y.shape[1:]), y.dtype) for y in empty)
    return tuple(_stacked(rows, [*values[:carried], *nothing]))


@op("SequenceMap")
def sequence_map(first: Any, *rest: Any, body: ir.Graph, tracer: Tracer) -> tuple[Any, ...]:
    inputs, results = [first, *rest], len(body.outputs)
    step, outer = tracer.subgraph(body, shapes_of(inputs))
    return tuple(tracer.call(run_map, [*inputs, *outer], results, step=step, mapped=len(inputs), results=results))


def run_map(*values: Any, step: Subprogram, mapped: int, results: int) -> tuple[Any, ...]:
    require(isinstance(values[0], list), "its first input must be a sequence")
    columns = [x if isinstance(x, list) else [x] * len(values[0]) for x in values[:mapped]]
    lengths = [len(column) for column in columns]
    require(len(set(lengths)) == 1, f"its sequences differ in length: {lengths}")
    rows = [step([*row, *values[mapped:]]) for row in zip(*columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(results))
