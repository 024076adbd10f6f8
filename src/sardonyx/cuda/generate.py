"""Choose each kernel's generator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..plan.kernels import Gemm, Kernel, LoopNest, RowFusion, Stencil
from ..symbolic.index import Index, hint
from .kernels import attention, loops, row_fusion
from .kernels import gemm as product
from .kernels.source import Generated, NoDeviceForm
from .kernels.target import Target


@dataclass(frozen=True)
class Step:
    """Any one of `choices` does the work. The likeliest to be fastest is first."""

    choices: Sequence[Generated]
    label: str
    flops: Index
    origins: tuple[str, ...]
    schedule: str = ""
    cycles: float = 0


def generate_steps(kernels: Sequence[Kernel], target: Target) -> Iterator[Step]:
    """It raises `NoDeviceForm` if any of them has none."""
    for kernel in kernels:
        match kernel:
            case LoopNest():
                yield _step(_kind(kernel), kernel, [loops.generate(kernel, target)])
            case Stencil():
                yield _step(
                    "depthwise" if kernel.weights else "pool", kernel, [loops.generate(loops.as_nest(kernel), target)]
                )
            case Gemm():
                prepared, epilogues = product.prepare(kernel, target)
                choices = [product.generate(prepared, tile, target) for tile in product.choices(prepared, target)]
                yield _step("convolution" if kernel.window else "product", kernel, choices)
                yield from generate_steps(epilogues, target)
            case RowFusion() if found := attention.recognise(kernel):
                yield _step(
                    "attention",
                    kernel,
                    [attention.generate(found, tile, target) for tile in attention.choices(found, target)],
                )
            case RowFusion() if chain := row_fusion.generate(kernel, target):
                yield _step("rows", kernel, [chain])
            case RowFusion():
                yield from generate_steps(row_fusion.parts(kernel), target)
            case _:
                raise NoDeviceForm


def _kind(nest: LoopNest) -> str:
    if nest.reduction or nest.in_order:
        return "reduce" if nest.reduction else "update"
    return "copy" if nest.store.value.op == "load" else "map"


def _step(kind: str, kernel: Kernel, choices: Sequence[Generated]) -> Step:
    sizes = "x".join(str(hint(size)) for size in kernel.store.target.shape)
    return Step(choices, f"{kind} {sizes}".strip(), 0 if kind == "copy" else _operations(kernel), kernel.origins)


def _operations(kernel: Kernel) -> Index:
    terms: Index = 1
    match kernel:
        case RowFusion():
            return sum(map(_operations, kernel.members))
        case Gemm():
            terms = 2 * kernel.depth
        case Stencil():
            terms = kernel.window.taps * (2 * kernel.weights.shape[0] if kernel.weights else 1)
        case LoopNest():
            terms = loops.count(kernel.reduction.over if kernel.reduction else kernel.in_order)
    return loops.count(kernel.axes) * terms
