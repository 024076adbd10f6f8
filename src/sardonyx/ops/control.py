"""If, Loop, Scan and SequenceMap. Each body is compiled once, and Python goes round the loop."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..plan import guards
from ..plan.dtypes import F32, I64
from ..plan.expr import require
from ..plan.tensor import Table, Tensor
from ..plan.views import move_axis, section
from .registry import op
from .tracer import Subprogram, Tracer


def _shapes(values: Sequence[Any]) -> list[Sequence[Any] | None]:
    return [value.shape if isinstance(value, Tensor) else None for value in values]


def _truth(condition: np.ndarray) -> bool:
    require(condition.size == 1, f"a condition must have one element, not shape {list(condition.shape)}")
    return bool(condition.item())


@op("If")
def if_(
    condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph, outputs: int, tracer: Tracer
) -> tuple[Any, ...]:
    require(len(then_branch.outputs) == len(else_branch.outputs) == outputs, "each branch must give all its outputs")
    if condition.is_constant or isinstance(condition, Table):  # sizes decide, so the branch joins the program
        return tuple(tracer.inline(then_branch if _truth(condition.cast(I64).value()) else else_branch, []))
    (then, then_reads), (otherwise, else_reads) = (tracer.subgraph(graph, []) for graph in (then_branch, else_branch))
    inputs = [condition, *then_reads, *else_reads]
    return tuple(tracer.call(run_if, inputs, outputs, then=then, otherwise=otherwise, split=len(then_reads)))


def run_if(condition: np.ndarray, *outer: Any, then: Subprogram, otherwise: Subprogram, split: int) -> tuple[Any, ...]:
    return tuple(then(outer[:split]) if _truth(condition) else otherwise(outer[split:]))


def _empty_stacks(values: Sequence[ir.Value]) -> list[np.ndarray]:
    """The scan outputs of a loop that never runs, for which only the declared types can speak."""
    shapes = ([size if isinstance(size, int) else 0 for size in value.shape or ()] for value in values)
    dtypes = (F32 if value.dtype is None else value.dtype.numpy() for value in values)
    return [np.empty((0, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _stacked(rows: list[list[Any]], empty: list[np.ndarray]) -> list[np.ndarray]:
    return [np.stack(column) for column in zip(*rows, strict=True)] if rows else empty


@op("Loop")
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *state: Any, body: ir.Graph, tracer: Tracer
) -> tuple[Any, ...]:
    require(len(body.inputs) == 2 + len(state) <= 1 + len(body.outputs), "its body does not fit its carried values")
    step, outer = tracer.subgraph(body, [(), (), *_shapes(state)])
    empty = _empty_stacks(body.outputs[1 + len(state) :])
    inputs = [trips, condition, *state, *outer]
    return tuple(tracer.call(run_loop, inputs, len(body.outputs) - 1, step=step, carried=len(state), empty=empty))


def run_loop(
    trips: np.ndarray | None,
    condition: np.ndarray | None,
    *values: Any,
    step: Subprogram,
    carried: int,
    empty: list[np.ndarray],
) -> tuple[Any, ...]:
    state, outer, rows = values[:carried], values[carried:], []
    going = np.array(True) if condition is None else condition
    for trip in itertools.count() if trips is None else range(int(trips.item())):
        if not _truth(going):
            break
        going, *results = step([np.array(trip, I64), going, *state, *outer])
        state = tuple(results[:carried])
        rows.append(results[carried:])
    return (*state, *_stacked(rows, empty))


def _oriented(x: Tensor, backwards: int) -> Tensor:
    return section(x, 0, x.shape[0] - 1, x.shape[0], -1) if backwards else x


@op("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: ir.Graph,
    num_scan_inputs: int,
    tracer: Tracer,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    carried = len(inputs) - num_scan_inputs
    require(
        0 <= carried <= len(body.outputs) and num_scan_inputs > 0 and len(body.inputs) == len(inputs),
        "its body does not fit its inputs",
    )

    def settings(
        values: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
    ) -> list[tuple[Tensor, int, int]]:
        require(max(len(axes), len(directions)) <= len(values), "it has more axes or directions than scanned values")
        return list(itertools.zip_longest(values, axes, directions, fillvalue=0))  # type: ignore[arg-type]

    given = settings(inputs[carried:], scan_input_axes, scan_input_directions)
    scanned = [_oriented(move_axis(x, axis, 0), backwards) for x, axis, backwards in given]
    require(all(guards.equal(x.shape[0], scanned[0].shape[0]) for x in scanned), "its scanned inputs differ in length")
    step, outer = tracer.subgraph(body, [*_shapes(inputs[:carried]), *(x.shape[1:] for x in scanned)])
    empty = _empty_stacks(body.outputs[carried:])
    results = tracer.call(
        run_scan,
        [*inputs[:carried], *scanned, *outer],
        len(body.outputs),
        step=step,
        carried=carried,
        scanned=len(scanned),
        empty=empty,
    )
    stacks = settings(results[carried:], scan_output_axes, scan_output_directions)
    return (
        *results[:carried],
        *(move_axis(_oriented(y, back), 0, axis) if axis or back else y for y, axis, back in stacks),
    )


def run_scan(*values: Any, step: Subprogram, carried: int, scanned: int, empty: list[np.ndarray]) -> tuple[Any, ...]:
    """`step` takes the state, a row of each scanned value and the rest, and gives the state and a row of each stack."""
    state, sequences, outer, rows = (
        values[:carried],
        values[carried : carried + scanned],
        values[carried + scanned :],
        [],
    )
    for position in range(len(sequences[0])):
        results = step([*state, *(sequence[position, ...] for sequence in sequences), *outer])
        state = tuple(results[:carried])
        rows.append(results[carried:])
    return (*state, *_stacked(rows, empty))


@op("Scan", since=8)
def scan_of_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: ir.Graph,
    num_scan_inputs: int,
    tracer: Tracer,
    directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    carried = len(inputs) - num_scan_inputs
    step, outer = tracer.subgraph(body, [None] * len(inputs))
    attributes = {"step": step, "carried": carried, "empty": _empty_stacks(body.outputs[carried:])}
    return tuple(
        tracer.call(
            run_batches,
            [lengths, *inputs, *outer],
            len(body.outputs),
            directions=directions or [0] * num_scan_inputs,
            **attributes,
        )
    )


def run_batches(
    lengths: np.ndarray | None, *values: Any, carried: int, directions: Sequence[int], **rest: Any
) -> tuple[Any, ...]:
    count, (batch, longest) = carried + len(directions), values[carried].shape[:2]
    results = []
    for n in range(batch):
        length = longest if lengths is None else lengths[n]
        sequences = [
            x[n, :length][:: -1 if backwards else 1].copy()
            for x, backwards in zip(values[carried:], directions, strict=False)
        ]
        outputs = run_scan(
            *(x[n, ...] for x in values[:carried]),
            *sequences,
            *values[count:],
            carried=carried,
            scanned=len(directions),
            **rest,
        )
        results.append(
            [
                *outputs[:carried],
                *(np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in outputs[carried:]),
            ]
        )
    return tuple(np.stack(column) for column in zip(*results, strict=True))


@op("SequenceMap")
def sequence_map(*inputs: Any, body: ir.Graph, tracer: Tracer) -> tuple[Any, ...]:
    step, outer = tracer.subgraph(body, [None] * len(inputs))
    return tuple(
        tracer.call(
            run_map, [*inputs, *outer], len(body.outputs), step=step, mapped=len(inputs), results=len(body.outputs)
        )
    )


def run_map(*values: Any, step: Subprogram, mapped: int, results: int) -> tuple[Any, ...]:
    count = len(values[0])
    columns = [x if isinstance(x, list) else [x] * count for x in values[:mapped]]
    rows = [step([*row, *values[mapped:]]) for row in zip(*columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(results))
