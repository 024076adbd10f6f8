"""Code for a chain of kernels that runs a few rows at a time."""

from dataclasses import replace

from ...llvm.task_function import TaskFunction
from ...plan.kernels import Gemm, RowFusion, operations
from ...plan.memory import Buffer
from ...plan.row_fusion import tensor_axes
from ...processors.target import Target
from ...symbolic.index import ceil_div, minimum, product, unflatten
from ..gemm.macrokernel import Macrokernel
from ..schedules import LoopSchedule, RowFusionSchedule
from .loops import emit_loops


def emit(kernel: RowFusion, schedule: RowFusionSchedule, target: Target) -> TaskFunction:
    """The products among the kernel's members have their weights packed."""
    *outer, length = (axis.extent for axis in kernel.axes)
    k, rows, chunk = TaskFunction(target, schedule.label, operations(kernel)), schedule.rows, schedule.blocks_per_task
    count = product(outer) * ceil_div(length, rows)
    [number] = k.task([ceil_div(count, chunk)])
    for turn in k.loop(number * chunk, minimum(number * chunk + chunk, count)):
        k.assign(schedule.turn, turn)
        *place, band = unflatten(schedule.turn, [*outer, ceil_div(length, rows)])
        if isinstance(length, int):
            k.assign(schedule.first, minimum(band * rows, length - rows))
        else:
            k.assign(schedule.count, minimum(rows, length - band * rows))
        k.changing.update(part.store.target.storage for part in schedule.parts)
        for member, part, own in zip(kernel.members, schedule.parts, schedule.members, strict=True):
            if isinstance(own, LoopSchedule):
                emit_loops(k, own, {})
                continue
            assert isinstance(member, Gemm) and isinstance(member.weights, Buffer) and isinstance(part, Gemm)
            corner = dict(zip((tensor_axes(member)[n] for n in kernel.shared), [*place, schedule.first], strict=True))
            batch = [corner.get(axis, 0) for axis in member.axes[: member.batch_rank]]
            start, panels = k.pointer(member.weights, [*batch, 0, 0]), ceil_div(part.columns, own.tile.columns)
            part = replace(part, ignores_denormals=own.ignores_denormals)
            macrokernel = Macrokernel(k, part, own.tile, [0] * part.batch_rank, start)
            macrokernel.multiply((0, ceil_div(product(part.rows), own.tile.rows)), (0, panels), panels)
    return k
