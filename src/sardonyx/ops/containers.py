"""Sequences, which are lists of arrays, and optionals, which are their element or None."""

from typing import Any

import numpy as np

from ..errors import axis_of, require
from ..runtime.interpreter import for_native_code
from ..tensors.tensor import Constant, Tensor
from .registry import op
from .tracer import Tracer

type Arrays = list[np.ndarray]


def _length(sequence: Arrays) -> int:
    require(isinstance(sequence, list), "its input must be a sequence")
    return len(sequence)


def _place(sequence: Arrays, position: np.ndarray | None, inserting: bool = False) -> int:
    """Returns the position counted from the front. It defaults to the last valid one."""
    length = _length(sequence)
    last = length if inserting else length - 1
    require(position is None or position.size == 1, "a position must be one integer")
    place = last if position is None else int(position.item())
    require(-length <= place <= last, f"position {place} is out of range for a sequence of {length} tensors")
    return place + length if place < 0 else place


def _of_one_type(sequence: Arrays) -> Arrays:
    require(all(isinstance(x, np.ndarray) for x in sequence), "a sequence can hold only tensors")
    dtypes = sorted(map(str, {x.dtype for x in sequence}))
    require(len(dtypes) <= 1, f"a sequence must have one element type, not {' and '.join(dtypes)}")
    return sequence


@op("SequenceEmpty", host=True)
def sequence_empty(*, dtype: int = 1) -> Arrays:
    return []


@op("SequenceConstruct", host=True)
def sequence_construct(first: np.ndarray, *rest: np.ndarray) -> Arrays:
    return _of_one_type([first, *rest])


@op("SequenceLength", host=True)
def sequence_length(sequence: Arrays) -> np.ndarray:
    return np.array(_length(sequence), np.int64)


@op("SequenceAt", host=True)
def sequence_at(sequence: Arrays, position: np.ndarray) -> np.ndarray:
    return sequence[_place(sequence, position)]


@op("SequenceInsert", host=True)
def sequence_insert(sequence: Arrays, x: np.ndarray, position: np.ndarray | None = None) -> Arrays:
    place = _place(sequence, position, inserting=True)
    _of_one_type([*sequence[:1], x])
    return [*sequence[:place], x, *sequence[place:]]


@op("SequenceErase", host=True)
def sequence_erase(sequence: Arrays, position: np.ndarray | None = None) -> Arrays:
    place = _place(sequence, position)
    return sequence[:place] + sequence[place + 1 :]


@op("SplitToSequence", host=True)
def split_to_sequence(x: np.ndarray, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1) -> Arrays:
    axis = axis_of(axis, x.ndim)
    whole = x.shape[axis]
    if split is None or split.ndim == 0:
        each = 1 if split is None else int(split)
        require(each > 0, f"cannot split into parts of size {each}")
        ends = list(range(each, whole + each, each))
    else:
        fits = split.ndim == 1 and min(split.tolist(), default=0) >= 0 and sum(split.tolist()) == whole
        require(fits, f"cannot split axis {axis} of {list(x.shape)} into parts of sizes {split.tolist()}")
        ends = np.cumsum(split).tolist()
    parts = np.split(x, ends, axis)[:-1]
    # The standard ignores keepdims beside a split, but PyTorch exported `unbind` with a split of 1.
    drops_axis = not keepdims and (split is None or (split.ndim == 0 and split == 1))
    return [for_native_code(part.squeeze(axis) if drops_axis else part) for part in parts]


@op("ConcatFromSequence", host=True)
def concat_from_sequence(sequence: Arrays, *, axis: int, new_axis: int = 0) -> np.ndarray:
    require(_length(sequence) > 0, "cannot join an empty sequence")
    axis = axis_of(axis, sequence[0].ndim + bool(new_axis))
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


# A program is specialised on which of its values are tensors, so for those the answers below cost nothing in a run.


@op("Optional")
def optional(x: Any = None, *, tracer: Tracer, type: Any = None) -> Any:  # noqa: A002
    return x


@op("OptionalHasElement")
def optional_has_element(x: Any = None, *, tracer: Tracer) -> Any:
    return Constant(x is not None) if x is None or isinstance(x, Tensor) else tracer.call(has_element, [x], 1)[0]


def has_element(x: Any) -> np.ndarray:
    return np.array(x is not None)


@op("OptionalGetElement")
def optional_get_element(x: Any, *, tracer: Tracer) -> Any:
    return get_element(x) if x is None or isinstance(x, Tensor) else tracer.call(get_element, [x], 1)[0]


def get_element(x: Any) -> Any:
    require(x is not None, "the optional is empty")
    return x
