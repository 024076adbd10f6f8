"""Code that finds each row's largest keys with a heap, whose root is the worst of the best so far."""

from ...llvm.builder import Pointer, Variable
from ...llvm.elements import Elements
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import TopKKernel
from ...processors.target import Target
from ...symbolic.index import Axis, Index, ceil_div, minimum, product, unflatten
from ..schedules import TopKSchedule

type Item = tuple[Value, Value]  # An item is a key and its position.


class _Heap:
    def __init__(self, k: TaskFunction, keys: Pointer, positions: Pointer) -> None:
        self._k, self._keys, self._positions = k, keys, positions

    def __getitem__(self, place: Index) -> Item:
        return (self._keys + place).load(), (self._positions + place).load()

    def __setitem__(self, place: Index, item: Item) -> None:
        (self._keys + place).store(item[0])
        (self._positions + place).store(item[1])

    def sink(self, item: Item, start: Index, size: Index) -> None:
        """Put `item` at `start`, and move it down while a child is worse."""
        k = self._k
        hole = Variable(k.index(start))
        with k.repeat() as go_on:
            parent = k.bind(hole.get())
            left, right = 2 * parent + 1, minimum(2 * parent + 2, size - 1)
            go_on(k.below(left, size))
            child = k.bind(_is_worse(self[right], self[left]).choose(k.index(right), k.index(left)))
            worst = self[child]
            go_on(_is_worse(worst, item))
            self[parent] = worst
            hole.set(k.index(child))
        self[k.bind(hole.get())] = item


def _is_worse(a: Item, b: Item) -> Value:
    return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))


def emit(kernel: TopKKernel, schedule: TopKSchedule, target: Target) -> TaskFunction:
    *shape, count = (axis.extent for axis in kernel.axes)
    rows, length = product(shape), kernel.over.extent
    k, chunk = TaskFunction(target, schedule.label, rows * length), schedule.rows_per_task
    [number] = k.task([ceil_div(rows, chunk) * minimum(count, 1)])
    for row in k.loop(number * chunk, minimum(number * chunk + chunk, rows)):
        indices = unflatten(row, shape)
        outer = dict(zip(kernel.axes, indices, strict=False))
        heap = _Heap(k, k.pointer(kernel.keys, (*indices, 0)), k.pointer(kernel.store.target, (*indices, 0)))

        def item(position: Index, outer: dict[Axis, Index] = outer) -> Item:
            return Elements(k, outer | {kernel.over: position})(kernel.store.value), k.index(position)

        for position in k.loop(0, count):
            heap[position] = item(position)
        for done in k.loop(0, count // 2):
            heap.sink(heap[count // 2 - 1 - done], count // 2 - 1 - done, count)
        for start, lanes in k.vector_loop(count, length, target.lanes):
            keys = Elements(k, outer | {kernel.over: start}, kernel.over, lanes)(kernel.store.value)
            with k.when((keys > heap[0][0]).any()):  # Soon most vectors hold nothing of interest.
                for position in k.loop(start, minimum(start + lanes.width, length)):
                    candidate = item(position)
                    with k.when(candidate[0] > heap[0][0]):
                        heap.sink(candidate, 0, count)
        for done in k.loop(1, count):
            last, heap[count - done] = heap[count - done], heap[0]
            heap.sink(last, 0, count - done)
    return k
