"""Operators that only rearrange elements."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from ...errors import InvalidArgument, InvalidGraph, axis_of, require
from ...runtime.abi import LARGEST_SIZE
from ...symbolic import guards
from ...symbolic.expr import Expr
from ...symbolic.index import Index, ceil_div, hint, opaque, product, terms_of
from ...tensors import views
from ...tensors.tensor import Tensor, from_sizes, tabulate
from ...tensors.views import axes_of
from ..operands import integers
from ..registry import op

_MAX_TERMS = 8  # LLVM's time grows steeply with the number of free sizes that an address sums.


@op("Identity")
def identity(x: Any) -> Any:
    return x


@op("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = shape.sizes()
    for axis, size in enumerate(sizes):
        # A free size that already equals what a zero would copy needs no guard.
        if not allowzero and x.shape[axis : axis + 1] != (size,) and guards.equal(size, 0):
            require(axis < x.rank, f"the shape {guards.show(sizes)} copies a size that {guards.show(x.shape)} lacks")
            sizes[axis] = x.shape[axis]
    unknown = [axis for axis, size in enumerate(sizes) if guards.equal(size, -1)]
    if unknown:
        known = product(views.replaced(sizes, unknown[0]))
        if len(unknown) > 1 or not guards.less(0, known):
            raise InvalidArgument(f"cannot reshape {guards.show(x.shape)} to {guards.show(sizes)}")
        sizes[unknown[0]] = x.size // known
    return views.reshape(x, sizes)


@op("Reshape")
def reshape_by_attribute(x: Tensor, *, shape: Sequence[int]) -> Tensor:
    return reshape(x, from_sizes(shape))


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return views.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@op("Squeeze")
def squeeze(x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    if axes:
        gone = {axis_of(axis, x.rank) for axis in axes}
    else:
        gone = {axis for axis, size in enumerate(x.shape) if guards.equal(size, 1)}
    require(
        all(guards.equal(x.shape[axis], 1) for axis in gone), f"cannot squeeze axes {axes} of {guards.show(x.shape)}"
    )
    return tabulate((size for axis, size in enumerate(x.shape) if axis not in gone), lambda *i: x[_spliced(i, gone, 0)])


@op("Squeeze", since=13)
def squeeze_13(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze(x, axes=integers(axes))


def _spliced(items: Sequence[Index], places: Collection[int], filler: int) -> list[Index]:
    rest = iter(items)
    return [filler if place in places else next(rest) for place in range(len(items) + len(places))]


@op("Unsqueeze")
def unsqueeze(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return views.reshape(x, _spliced(x.shape, axes_of(axes, x.rank + len(axes)), 1))


@op("Unsqueeze", since=13)
def unsqueeze_13(x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze(x, axes=integers(axes) or [])


@op("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return views.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return views.expand(x, shape.sizes())


@op("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.sizes()
    require(len(counts) == x.rank, f"{x.rank} axes need as many repeats, not {len(counts)}")
    require(not any(guards.less(count, 0) for count in counts), f"the repeats {guards.show(counts)} cannot be negative")
    return tabulate(
        (size * count for size, count in zip(x.shape, counts, strict=True)),
        lambda *i: x[[place % size for place, size in zip(i, x.shape, strict=True)]],
    )


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    if blocksize < 1 or mode not in ("DCR", "CRD"):
        raise InvalidGraph(f"it needs a positive block size and the mode DCR or CRD, not {blocksize} and {mode!r}")
    require(x.rank == 4, f"its input must have rank 4, not {x.rank}")


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (batch, channels, height, width), area = x.shape, blocksize**2
    require(guards.equal(channels % area, 0), f"the channels of {guards.show(x.shape)} are not a multiple of {area}")
    depth = channels // area

    def element(n: Index, c: Index, row: Index, column: Index) -> Expr:
        corner = row % blocksize * blocksize + column % blocksize
        return x[n, corner * depth + c if mode == "DCR" else c * area + corner, row // blocksize, column // blocksize]

    return tabulate((batch, depth, height * blocksize, width * blocksize), element)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (batch, depth, *sides), area = x.shape, blocksize**2
    require(
        all(guards.equal(side % blocksize, 0) for side in sides),
        f"the height and width of {guards.show(x.shape)} are not multiples of {blocksize}",
    )

    def element(n: Index, channel: Index, row: Index, column: Index) -> Expr:
        corner, c = (channel // depth, channel % depth) if mode == "DCR" else (channel % area, channel // area)
        return x[n, c, row * blocksize + corner // blocksize, column * blocksize + corner % blocksize]

    return tabulate((batch, depth * area, *(side // blocksize for side in sides)), element)


@op("Concat")
def concat(first: Tensor, *rest: Tensor, axis: int = 1) -> Tensor:
    axis, parts = axis_of(axis, first.rank), [first, *rest]
    if len({tuple(map(hint, views.replaced(part.shape, axis))) for part in parts}) > 1:
        # As in ONNX Runtime, an empty part need not match the others, since models use one to start a list.
        parts = [part for part in parts if part.rank != first.rank or not guards.equal(part.shape[axis], 0)] or parts
    while len(terms_of(sum(part.shape[axis] for part in parts))) > _MAX_TERMS and len(parts) > _MAX_TERMS:
        parts = [_joined(parts[start : start + _MAX_TERMS], axis) for start in range(0, len(parts), _MAX_TERMS)]
    return views.concat(parts, axis)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate, and give the joined size a symbol of its own, so that no address sums over all the parts."""
    whole = views.concat(parts, axis)
    return tabulate(views.replaced(whole.shape, axis, opaque(whole.shape[axis])), lambda *i: whole[i])


def _split(x: Tensor, axis: int, sizes: Sequence[Index] | None, count: int, uneven: bool = False) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.rank)
    whole = x.shape[axis]
    require(count > 0, "it must have an output")
    if not sizes:
        each = ceil_div(whole, count)
        sizes = [each] * (count - 1) + [whole - each * (count - 1) if uneven else each]
    fits = len(sizes) == count and guards.equal(sum(sizes), whole) and not any(guards.less(size, 0) for size in sizes)
    require(
        fits, f"cannot split axis {axis} of {guards.show(x.shape)} into {count} parts of sizes {guards.show(sizes)}"
    )
    return tuple(
        views.section(x, axis, start, size)
        for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    )


@op("Split")
def split_by_attribute(
    x: Tensor, *, outputs: int, axis: int = 0, split: Sequence[int] | None = None
) -> tuple[Tensor, ...]:
    return _split(x, axis, split, outputs)


@op("Split", since=13)
def split(
    x: Tensor, sizes: Tensor | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    require(num_outputs in (None, outputs), f"num_outputs is {num_outputs}, but the node has {outputs} outputs")
    return _split(x, axis, None if sizes is None else sizes.sizes(), outputs, uneven=num_outputs is not None)


def _slice(
    x: Tensor, starts: Sequence[Index], ends: Sequence[Index], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Tensor:
    axes, steps = axes_of(axes or range(len(starts)), x.rank), steps or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps must have one length")
    require(0 not in steps, "a step cannot be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step < 0 and any(guards.equal(end, largest) for largest in (2**31 - 1, 2**63 - 1)):
            end = -size - 1  # opset 10 advises INT_MAX for "to the end", and ONNX Runtime obeys in either direction
        start, end = (place + size if guards.less(place, 0) else place for place in (start, end))
        if step > 0:
            start, end = guards.clamp(start, 0, size), guards.clamp(end, 0, size)
        elif guards.less(0, size):
            start, end = guards.clamp(start, 0, size - 1), guards.clamp(end, -1, size - 1)
        else:
            continue
        span = end - start if step > 0 else start - end
        count = 0 if guards.less(span, 0) else ceil_div(span, min(abs(step), LARGEST_SIZE))
        x = views.section(x, axis, start, count, step)
    return x


@op("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@op("Slice", since=10)
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    return _slice(x, starts.sizes(), ends.sizes(), integers(axes), integers(steps))
