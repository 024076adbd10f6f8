"""Code that walks decision trees, several at once and without branches, so that their loads overlap."""

import functools

from ...llvm.builder import Pointer, Variable
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import TreeWalkKernel
from ...processors.target import Target
from ...symbolic.dtypes import I32, I64
from ...symbolic.index import ceil_div, maximum, minimum, static
from ..schedules import TreeWalkSchedule


def emit(kernel: TreeWalkKernel, schedule: TreeWalkSchedule, target: Target) -> TaskFunction:
    rows, trees = kernel.axes[0].extent, static(kernel.axes[1].extent)
    k = TaskFunction(target, schedule.label, rows * trees)
    together, height, value_words = schedule.trees_together, schedule.rows_per_task, kernel.x.dtype.itemsize // 4
    groups = ceil_div(trees, together)
    chunk = ceil_div(height // together, minimum(maximum(rows, 1), height))
    band, number = k.task([ceil_div(rows, height), ceil_div(groups, chunk)])

    def step(node: Value, values: Pointer) -> Value:
        record = k.pointer(kernel.records, (k.bind(node), 0))
        limit = Pointer(record.address(), kernel.x.dtype).load()
        value = (values + k.bind((record + value_words + 4).load().cast(I64)) * kernel.x.strides[1]).load()
        outcome = (~(value <= limit)).cast(I64) * 2 + (~((value < limit) | (value > limit))).cast(I64)
        return (record + value_words + k.bind(outcome)).load().cast(I64)

    for group in k.loop(number * chunk, minimum(number * chunk + chunk, groups)):
        first = k.let(minimum(group * together, trees - together), trees)
        for row in k.loop(band * height, minimum(band * height + height, rows)):
            nodes = [Variable(k.pointer(kernel.roots, [first + n]).load().cast(I64)) for n in range(together)]
            with k.repeat() as go_on:
                for node in nodes * 2:
                    node.set(step(node.get(), k.pointer(kernel.x, (row, 0))))
                go_on(functools.reduce(Value.min, (node.get() for node in nodes)) < kernel.first_leaf)
            for n, node in enumerate(nodes):
                k.pointer(kernel.store.target, (row, first + n)).store((node.get() - kernel.first_leaf).cast(I32))
    return k
