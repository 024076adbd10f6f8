"""Where a fast algorithm is as accurate as a direct sum: a test of the weights, and one of the data at run time.

A direct sum errs in proportion to the sum of |w||x| over an output's own terms. Winograd's convolution, his inner
product and int16 codes err in proportion to the norms of a whole tile, row or filter. So they run only where the first
cannot be much smaller than the second: the weights are dense, and each window has several inputs that matter.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ...llvm.builder import ONE, Lanes, Variable
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.memory import Buffer, constant
from ...symbolic.dtypes import F32, I32
from ...symbolic.index import Index

_CHUNK = 1 << 17  # These many weights are examined together, in the cache.
_RANGE = 2.0**48  # With magnitudes within this factor of 1, no square or transform overflows or loses digits.
_NEGLIGIBLE = 2.0**-100  # Weight decay leaves filters this small, with no regularity at all.
_WEAK = 2.0**-2  # It also leaves zeros in channels that are this small beside the median one.
# Larger shares come from a mask or a pruning, and not from training: of zeros, and of channels that a filter ignores.
_MOST_ZEROS, _MOST_IGNORED_IN_PRODUCTS, _MOST_IGNORED_IN_WINDOWS = 2.0**-5, 2.0**-17, 2.0**-9
_COARSEST_GRID = 12  # Sums of weights with no more bits than this are often exact.

# These are shares of a filter's root mean square.
_HOLE, _FAINT = 2.0**-16, 2.0**-8  # Two holes in a channel are no accident, nor are three faint taps of one filter.
_SMALL, _MOST_SMALL = 2.0**-6, 1 / 4  # In a dense filter, at most that part of the weights is so small.
_LEAST_TAP = 2.0**-5
_LEAST_SUM = 2.0**-8  # This is the least that a passing window's terms can sum to, in units of their norm.

_FEWEST_TERMS = 4
# The square of a window's sum must be this share of its tile's sum of squares, for each channel, and at least that.
_SHARE_OF_TILE, _LEAST_SHARE = 1 / 128, 0.5
_UNCOUNTED = 2.0**-20  # This is not zero, so that a sum of magnitudes is zero only if all of them are.
_HEADROOM = 12  # Ordinary data rarely passes unless a window has this many times the terms that it needs.
_GAINS, _COUNTED, _LIMITS = range(3)
_PADDING = 512  # A micro-kernel pads the depth by fewer steps than this.


@dataclass(frozen=True)
class Conditioning:
    """What the test of the data needs to know of weights that have passed theirs.

    Inputs are multiplied by `gains` and weights divided by them, which makes all channels alike. Gains are powers of
    two with random signs, so they change no digit, and a channel whose weights are all zero has a gain of zero.
    """

    table: Buffer  # Each layer's figures are data, so that equal layers share their code.
    is_coarse: bool  # The weights have so few bits that their sums with coarse inputs can be exact.
    has_twins: bool = field(compare=False)  # Two of the filters are equal.
    terms: int = field(compare=False)  # A window passes if it has this many terms that matter.
    norms: np.ndarray = field(compare=False)  # Each balanced filter has this norm.

    @property
    def gains(self) -> np.ndarray:
        assert self.table.storage.array is not None
        return self.table.storage.array[_GAINS, :-_PADDING]

    def suits(self, terms: int) -> bool:
        """Says whether ordinary data is likely to pass, in sums of so many terms."""
        return terms >= _HEADROOM * self.terms

    def balanced(self, weights: np.ndarray, group: int = 0) -> np.ndarray:
        """Divides one group's (..., channels, filters) weights by their gains."""
        return weights * reciprocal(self.gains.reshape(-1, weights.shape[-2], 1)[group])


def examine(weights: np.ndarray) -> Conditioning | None:
    """Tests (*groups, taps, channels, filters) weights, and returns None if their sums must be direct."""
    groups = []
    for group in np.ndindex(weights.shape[:-3]):
        if (figures := _examine_group(weights[group])) is None:
            return None
        groups.append(figures)
    gains, counted, norms, terms, bits, twins = map(np.array, zip(*groups, strict=True))
    table = np.zeros((3, gains.size + _PADDING), F32)
    # The signs keep the inner product's sums of x0 * x1 small where inputs are all positive.
    table[_GAINS, :-_PADDING] = gains.ravel() * np.random.default_rng(0).choice([-1, 1], gains.size)
    table[_COUNTED, :-_PADDING] = np.where(counted.ravel(), 1, _UNCOUNTED)
    table[_LIMITS, 0], table.view(I32)[_LIMITS, 1] = terms.max(), (1 << min(bits.min(), 23)) - 1
    table[_LIMITS, 2] = np.clip(weights.shape[-2] * _SHARE_OF_TILE, _LEAST_SHARE, _FEWEST_TERMS)
    return Conditioning(constant(table), bool(bits.min() < 24), bool(twins.any()), int(terms.max()), norms)


def _magnitudes(weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the magnitudes of some filters at a time, in the order that they lie in memory."""
    step = max(_CHUNK // math.prod(weights.shape[:2]), 16 if weights.strides[-1] > 4 else 128)
    return (np.abs(weights[..., first : first + step]) for first in range(0, weights.shape[-1], step))


def _examine_group(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int, bool] | None:
    taps, channels, _ = weights.shape
    sizes, totals, bits = np.zeros((taps, channels), F32), [], 24
    if channels > 128 * _PADDING:
        return None
    for part in _magnitudes(weights):
        totals.append(np.einsum("tcf->f", part))
        if not totals[-1].max() < _RANGE or (bits := min(bits, _grid_bits(part))) <= _COARSEST_GRID:
            return None
        sizes += np.einsum("tcf,f->tc", part, reciprocal(totals[-1]))
    if not sizes.any() or channels < 2:
        return None
    is_live = sizes.any(0)
    is_live[~is_live] = weights[:, ~is_live].any((0, 2))
    gains, live = power_of_two(sizes.sum(0) / sizes.sum(0).max()).clip(min=1 / _RANGE) * is_live, int(is_live.sum())

    # Only the small weights can spoil a sum, and they are few enough to sort.
    scales, found, norms, first = np.empty_like(weights[..., :1]), [], [], 0
    scales[...] = reciprocal(gains)[:, None]
    for part, total in zip(_magnitudes(weights), totals, strict=True):
        part *= reciprocal(total)
        part *= scales
        norm = np.sqrt(np.einsum("tcf,tcf->f", part, part))
        typical = norm / math.sqrt(taps * live) * (total > _NEGLIGIBLE)
        if taps > 1 and (np.einsum("tcf,c->tf", part, is_live.astype(F32)) < _LEAST_TAP * live * typical).any():
            return None
        places = _nonzero(part < _SMALL * typical)
        if len(places[0]) > _MOST_SMALL * part.size + taps * (channels - live) * len(total):
            return None
        found.append((first + places[2], places[1], part[places] / typical[places[2]]))
        norms.append(norm * total)
        first += len(total)
    filters, owners, shares = map(np.concatenate, zip(*found, strict=True))
    is_zero = (shares == 0) & (gains >= _WEAK * np.median(gains[is_live]))[owners]
    pairs = filters * channels + owners
    most_ignored = _MOST_IGNORED_IN_WINDOWS if taps > 1 else _MOST_IGNORED_IN_PRODUCTS
    ignored = len(_repeated(pairs[is_zero], taps))
    if is_zero.sum() > _MOST_ZEROS * weights.size or ignored * taps > most_ignored * weights.size:
        return None
    # Some filter may all but ignore these channels, so the size of their inputs vouches for nothing.
    counted = is_live.copy()
    counted[_repeated(owners[shares < _HOLE], 2)] = counted[_repeated(pairs[shares < _FAINT], 3) % channels] = False
    filters, shares = filters[counted[owners]], shares[counted[owners]]
    if np.bincount(filters).max(initial=0) > _MOST_SMALL * taps * counted.sum() or 2 * counted.sum() < live:
        return None
    marks = (np.concatenate(totals) + 1j * weights[0, gains.argmax()])[np.concatenate(totals) > _NEGLIGIBLE]
    return gains, counted, np.concatenate(norms), _terms(filters, shares), bits, len(np.unique(marks)) < len(marks)


def _repeated(values: np.ndarray, times: int) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts >= times]


def _nonzero(mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Does what `np.nonzero` does, which is many times slower unless the mask is flat."""
    order = np.argsort(mask.strides, stable=True)[::-1].tolist()
    places = np.unravel_index(np.flatnonzero(mask.transpose(order)), mask.transpose(order).shape)
    return tuple(places[axis] for axis in np.argsort(order))


def _terms(filters: np.ndarray, shares: np.ndarray) -> int:
    """Finds the least k from which each filter's k smallest weights sum to enough. It is given the small weights."""
    ordered = np.sort(filters + shares.astype(float))
    starts = np.searchsorted(ordered, np.floor(ordered))
    sums, ranks = np.cumsum(np.append(0, ordered % 1)), np.arange(1, len(ordered) + 1)
    counts = ranks - starts
    too_little = sums[ranks] - sums[starts] < _LEAST_SUM * np.sqrt(counts)
    return max(int(counts[too_little].max(initial=0)) + 1, _FEWEST_TERMS)


def _grid_bits(magnitudes: np.ndarray) -> int:
    """Counts the fewest bits in which some filter is whole numbers times a power of two, up to 24."""
    words = magnitudes.view(I32)
    if (words[0, :16] & 1).any(0).all():
        return 24
    words = words[..., np.bitwise_or.reduce(words, axis=(0, 1)) & 1 == 0]
    largest = words.max((0, 1)).view(F32)
    lowest_bits = words.view(F32) - np.where(words & 0x7FFFFF, words & words - 1, 0).view(F32)
    step = (lowest_bits.view(np.uint32) - 1).min((0, 1)) + 1  # A zero wraps round to the top.
    return int((np.frexp(largest)[1] - np.frexp(step.view(F32))[1] + 1)[largest > _NEGLIGIBLE].min(initial=24))


def reciprocal(x: np.ndarray) -> np.ndarray:
    """Returns 1 / x, or zero where x is zero or denormal."""
    return np.divide(1, x, out=np.zeros_like(x), where=np.abs(x) >= np.finfo(F32).tiny)


def power_of_two(x: np.ndarray) -> np.ndarray:
    """Returns the nearest power of two, or zero for zero."""
    return np.where(x > 0, np.ldexp(F32.type(1), np.frexp(x * F32.type(2**0.5))[1] - 1), 0).astype(F32)


class Gauge:
    """Generates the test of the data. It sums the magnitudes and the squares of so many `pixels`, lane by lane."""

    def __init__(self, k: TaskFunction, conditioning: Conditioning, width: int, pixels: int = 1) -> None:
        self._k, self._conditioning, self._width = k, conditioning, width
        self.sums, self.squares = ([Variable(k.zeros(F32, width)) for _ in range(pixels)] for _ in range(2))
        self.bits = Variable(k.zeros(I32, width))

    def _table(self, row: int, column: Index, lanes: Lanes = ONE) -> Value:
        return self._k.pointer(self._conditioning.table, (row, column)).load(lanes, invariant=True)

    def balanced(self, x: Value, channel: Index, lanes: Lanes, pixel: int = 0) -> Value:
        """Take in the inputs of adjacent channels, and return them times their gains."""
        x, total, squares = x * self._table(_GAINS, channel, lanes), self.sums[pixel], self.squares[pixel]
        size = abs(x).padded(self._width)
        total.set(size.fma(self._table(_COUNTED, channel, lanes).resized(self._width), total.get()))
        squares.set(size.fma(size, squares.get()))
        if self._conditioning.is_coarse:
            self.bits.set(self.bits.get() | size.bitcast(I32))
        return x

    def fails(self, sums: Value, squares: Value, whole: Value) -> Value:
        """Says whether windows with these totals must be summed directly. Their tile's squares sum to `whole`.

        The square of a window's sum over the sum of its squares is the number of its terms that matter.
        """
        needed = (squares * self._table(_LIMITS, 0)).max(whole * self._table(_LIMITS, 2))
        passes = ~(sums * sums < needed).any() & (whole > _RANGE**-2) & (whole < _RANGE**2)
        if self._conditioning.is_coarse:
            passes &= ~(self.bits.get().fold("or") & self._table(_LIMITS, 1).bitcast(I32)).equals(0)
        return ~passes & ((sums > 0).any() | ~whole.equals(0))

    def row_fails(self) -> Value:
        squares = self.squares[0].get().fold("add")
        return self.fails(self.sums[0].get().fold("add"), squares, squares)
