"""Einsum, as a chain of matrix products."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...errors import InvalidGraph, require
from ...symbolic import guards
from ...symbolic.expr import Expr
from ...symbolic.index import Index, hint, product
from ...tensors.contraction import matmul
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, broadcast_shapes, tabulate
from ...tensors.views import reshape
from ..registry import op

Label = str  # a letter, or for an axis under the ellipsis, its negative position there
type Sizes = dict[Label, Index]

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class Operand(NamedTuple):
    tensor: Tensor
    labels: list[Label]


@op("Einsum", since=12, widen=True)
def einsum(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    given, output = _parse(equation, (first, *rest))
    sizes = _sizes(given)
    operands = [_distinct(operand, sizes) for operand in given]
    operands = [_summed(operand, _needed(output, operands, [n])) for n, operand in enumerate(operands)]

    def result_size(pair: Sequence[int]) -> int:
        labels = {label for n in pair for label in operands[n].labels} & _needed(output, operands, pair)
        return hint(product(sizes[label] for label in labels))

    while len(operands) > 1:
        pair = min(itertools.combinations(range(len(operands)), 2), key=result_size)
        joined = _contracted(operands[pair[0]], operands[pair[1]], _needed(output, operands, pair), output, sizes)
        operands = [joined, *(operand for n, operand in enumerate(operands) if n not in pair)]
    return _arranged(operands[0], output, sizes)


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Operand], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [term.groups() for text in (*left.split(","), right) if (term := _TERM.fullmatch(text))]
    if not len(terms) - 2 == left.count(",") == len(tensors) - 1:
        raise InvalidGraph(f"{equation!r} is not an equation for {len(tensors)} operands")
    operands, widest = [], 0
    for tensor, (head, dots, tail) in zip(tensors, terms, strict=False):
        spare = tensor.rank - len(head + tail)
        require(spare >= 0 if dots else spare == 0, f"{equation!r} does not fit the shape {guards.show(tensor.shape)}")
        operands.append(Operand(tensor, [*head, *map(str, range(-spare, 0)), *tail]))
        widest = max(widest, spare)
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    head, dots, tail = terms[-1] if arrow else ("", "...", once)
    if len(set(head + tail) & set(left)) != len(head + tail):
        raise InvalidGraph(f"the output of {equation!r} repeats a letter, or has one that no operand has")
    return operands, [*head, *map(str, range(-widest if dots else 0, 0)), *tail]


def _sizes(operands: Sequence[Operand]) -> Sizes:
    sizes: Sizes = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            require(
                guards.equal(size, tensor.shape[labels.index(label)]),
                f"the diagonal {label!r} of {guards.show(tensor.shape)} is not square",
            )
            [sizes[label]] = broadcast_shapes([sizes.get(label, 1)], [size])
    return sizes


def _arranged(operand: Operand, order: Sequence[Label], sizes: Sizes) -> Tensor:
    """Returns a view with one axis for each label of `order`. Any other label is read at index 0."""

    def element(*indices: Index) -> Expr:
        at = dict(zip(order, indices, strict=True))
        return operand.tensor[[at.get(label, 0) for label in operand.labels]]

    return tabulate((sizes[label] for label in order), element)


def _distinct(operand: Operand, sizes: Sizes) -> Operand:
    """Take the diagonals of repeated labels, and drop the axes that broadcast."""
    own = dict(zip(operand.labels, operand.tensor.shape, strict=True))
    labels = [label for label, size in own.items() if guards.equal(size, sizes[label])]
    return Operand(_arranged(operand, labels, sizes), labels)


def _needed(output: Sequence[Label], operands: Sequence[Operand], without: Collection[int]) -> set[Label]:
    return {*output, *(label for n, operand in enumerate(operands) if n not in without for label in operand.labels)}


def _summed(operand: Operand, needed: Collection[Label]) -> Operand:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in needed]
    if not axes:
        return operand
    labels = [label for label in operand.labels if label in needed]
    return Operand(reduce_axes(operand.tensor, "add", axes, keep=False), labels)


def _contracted(a: Operand, b: Operand, needed: Collection[Label], output: Sequence[Label], sizes: Sizes) -> Operand:
    # The right operand is packed while compiling if it is constant, and its own axes are the ones written contiguously.
    def suits_right(operand: Operand) -> tuple[bool, bool]:
        return operand.tensor.is_constant, any(label in operand.labels for label in output[-1:])

    a, b = sorted((a, b), key=suits_right)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return Operand(_arranged(a, labels, sizes) * _arranged(b, labels, sizes), labels)

    outer, heights = ([sizes[label] for label in group] for group in (batch, rows))
    depth, width = (product(sizes[label] for label in group) for group in (inner, columns))
    left = reshape(_arranged(a, batch + rows + inner, sizes), (*outer, *(heights or [1]), depth))
    right = reshape(_arranged(b, batch + inner + columns, sizes), (*outer, *[1] * (len(rows) - 1), depth, width))
    return Operand(reshape(matmul(left, right), [sizes[label] for label in labels]), labels)
