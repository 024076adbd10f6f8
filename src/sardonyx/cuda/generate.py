"""Turn the plan's kernels into Triton source: choose schedules for each, and emit every one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..plan.kernels import Gemm, Kernel, LoopNest, RowFusion, Stencil, operations
from ..symbolic.index import Index
from . import scheduling
from .kernels import attention, gemm, loops, row_fusion
from .kernels.source import Generated, NoDeviceForm
from .kernels.target import Target


@dataclass(frozen=True)
class Step:
    """Any one of `choices` does the work, each by its own schedule. The likeliest to be fastest is first."""

    choices: Sequence[Generated]
    label: str
    flops: Index
    origins: tuple[str, ...]


def generate_steps(kernels: Sequence[Kernel], target: Target) -> Iterator[Step]:
    """Raises `NoDeviceForm` if any of the kernels cannot run on a card."""
    for kernel in kernels:
        match kernel:
            case LoopNest() | Stencil():
                nest = loops.as_nest(kernel) if isinstance(kernel, Stencil) else kernel
                yield _step(kernel, [loops.generate(scheduling.for_nest(nest, _kind(kernel), target), target)])
            case Gemm():
                half = gemm.fits_float16(kernel, target)
                schedules = scheduling.for_gemm(kernel, half, target)
                prepared, epilogues = gemm.prepare(kernel, schedules[0], half, target)
                yield _step(kernel, [gemm.generate(prepared, x, half, target) for x in schedules])
                yield from generate_steps(epilogues, target)
            case RowFusion() if found := attention.recognise(kernel):
                tiles = scheduling.for_attention(found, target)
                yield _step(kernel, [attention.generate(found, x, target) for x in tiles])
            case RowFusion() if schedule := scheduling.for_rows(kernel, target):
                yield _step(kernel, [row_fusion.generate(kernel, schedule, target)])
            case RowFusion():
                yield from generate_steps(row_fusion.parts(kernel), target)
            case _:
                raise NoDeviceForm


def _kind(kernel: LoopNest | Stencil) -> str:
    if isinstance(kernel, Stencil):
        return "depthwise" if kernel.weights else "pool"
    if kernel.reduction or kernel.in_order:
        return "reduce" if kernel.reduction else "update"
    return "copy" if kernel.store.value.op == "load" else "map"


def _step(kernel: Kernel, choices: Sequence[Generated]) -> Step:
    schedule = choices[0].schedule
    return Step(choices, schedule.label, 0 if schedule.algorithm == "copy" else operations(kernel), kernel.origins)
