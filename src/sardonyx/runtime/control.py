"""Run If, Loop, Scan and SequenceMap. This is apart from their operators, so that a cache hit needs no onnx."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import axis_of, require
from .interpreter import for_native_code

type Subprogram = Callable[[Sequence[Any]], list[Any]]  # It takes and returns NumPy values.
type Orientation = tuple[int, int]  # It holds the axis that is scanned, and whether backwards.


def _only(x: Any, meaning: str) -> Any:
    require(isinstance(x, np.ndarray) and x.size == 1, f"{meaning} must be a tensor of one element")
    return x.item()


def truth(condition: Any) -> bool:
    return bool(_only(condition, "a condition"))


def run_if(condition: np.ndarray, *outer: Any, then: Subprogram, otherwise: Subprogram, split: int) -> tuple[Any, ...]:
    return tuple(then(outer[:split]) if truth(condition) else otherwise(outer[split:]))


def _stacked(rows: list[list[Any]], empty: Sequence[np.ndarray]) -> list[np.ndarray]:
    columns = list(zip(*rows, strict=True))
    for column in columns:
        require(all(isinstance(x, np.ndarray) for x in column), "a scan output must be a tensor")
        shapes = [list(shape) for shape in dict.fromkeys(x.shape for x in column)]
        require(len(shapes) == 1, f"a scan output changes its shape from {shapes[0]} to {shapes[-1]}")
    return [np.stack(column) for column in columns] if rows else list(empty)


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
    true = np.ones(shapes[1], np.bool_)
    going = true if condition is None else condition
    for trip in itertools.count() if trips is None else range(int(_only(trips, "a trip count"))):
        if not truth(going):
            break
        going, *results = step([np.array(trip, np.int64, ndmin=len(shapes[0])), true, *state, *outer])
        state = tuple(results[:carried])
        if empty:
            rows.append(results[carried:])
    return (*state, *_stacked(rows, empty))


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
        writing = [(0, 0)] * len(empty)
        results = run_scan(
            *inputs, *values[count:], step=step, carried=carried, reading=reading, writing=writing, empty=empty
        )
        padded = (np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[carried:])
        rows.append([*results[:carried], *padded])
    nothing = (np.empty((0, longest, *y.shape[1:]), y.dtype) for y in empty)
    return tuple(_stacked(rows, [*values[:carried], *nothing]))


def run_map(*values: Any, step: Subprogram, mapped: int, results: int) -> tuple[Any, ...]:
    require(isinstance(values[0], list), "its first input must be a sequence")
    columns = [x if isinstance(x, list) else [x] * len(values[0]) for x in values[:mapped]]
    lengths = [len(column) for column in columns]
    require(len(set(lengths)) == 1, f"its sequences differ in length: {lengths}")
    rows = [step([*row, *values[mapped:]]) for row in zip(*columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(results))
