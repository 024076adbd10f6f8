"""Choose each kernel's generator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..plan.index import Index, hint
from ..plan.kernels import Kernel, Nest, Product, Rows, Stencil
from . import attention, loops, product, rows
from .source import Generated, NoDeviceForm
from .target import Target


@dataclass(frozen=True)
class Step:
    """Any one of `choices` does the work. The likeliest to be fastest is first."""

    choices: Sequence[Generated]
    label: str
    flops: Index
    origins: tuple[str, ...]


def generate_steps(kernels: Sequence[Kernel], target: Target) -> Iterator[Step]:
    """It raises `NoDeviceForm` if any of them has none."""
    for kernel in kernels:
        match kernel:
            case Nest():
                yield _step(_kind(kernel), kernel, [loops.generate(kernel, target)])
            case Stencil():
                yield _step(
                    "depthwise" if kernel.weights else "pool", kernel, [loops.generate(loops.as_nest(kernel), target)]
                )
            case Product():
                prepared, endings = product.prepare(kernel, target)
                choices = [product.generate(prepared, tile, target) for tile in product.choices(prepared, target)]
                yield _step("convolution" if kernel.window else "product", kernel, choices)
                yield from generate_steps(endings, target)
            case Rows() if found := attention.recognise(kernel):
                yield _step(
                    "attention",
                    kernel,
                    [attention.generate(found, tile, target) for tile in attention.choices(found, target)],
                )
            case Rows() if chain := rows.generate(kernel, target):
                yield _step("rows", kernel, [chain])
            case Rows():
                yield from generate_steps(rows.parts(kernel), target)
            case _:
                raise NoDeviceForm


def _kind(nest: Nest) -> str:
    if nest.reduction or nest.in_order:
        return "reduce" if nest.reduction else "update"
    return "copy" if nest.store.value.op == "load" else "map"


def _step(kind: str, kernel: Kernel, choices: Sequence[Generated]) -> Step:
    sizes = "x".join(str(hint(size)) for size in kernel.store.target.shape)
    return Step(choices, f"{kind} {sizes}".strip(), 0 if kind == "copy" else _operations(kernel), kernel.origins)


def _operations(kernel: Kernel) -> Index:
    terms: Index = 1
    match kernel:
        case Rows():
            return sum(map(_operations, kernel.members))
        case Product():
            terms = 2 * kernel.depth
        case Stencil():
            terms = kernel.window.taps * (2 * kernel.weights.shape[0] if kernel.weights else 1)
        case Nest():
            terms = loops.count(kernel.reduction.over if kernel.reduction else kernel.in_order)
    return loops.count(kernel.axes) * terms
