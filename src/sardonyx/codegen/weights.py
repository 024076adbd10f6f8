"""Constants in the form that kernels read them, made once and shared by all programs of a session."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from blake3 import blake3

from ..plan.memory import Buffer, constant
from ..runtime.system.mapping import evict
from ..runtime.system.pages import Heap
from ..symbolic.dtypes import F32


class Weights:
    def __init__(self) -> None:
        self._heap = Heap()
        self._packed: dict[Hashable, np.ndarray] = {}
        self._own: set[int] = set()

    def packed(
        self,
        source: np.ndarray | Sequence[np.ndarray],
        form: Hashable,
        shape: Sequence[int],
        fill: Callable[[np.ndarray], None],
        dtype: np.dtype = F32,
    ) -> Buffer:
        """Returns a constant that `fill` derives from `source`, starting from zeros. `form` names the derivation."""
        sources = [source] if isinstance(source, np.ndarray) else source
        key = tuple(map(_digest, sources)), form, tuple(shape)
        if key not in self._packed:
            array = self._heap.zeros(shape, dtype)
            fill(array)
            self._packed[key] = array
            self._own.add(id(array))
        evict(*sources)
        return constant(self._packed[key])

    def plain(self, array: np.ndarray) -> np.ndarray:
        """Returns `array` in C order. A large one that is so already, such as an embedding table, is not copied."""
        if id(array) in self._own or (array.nbytes > 1 << 16 and array.flags.c_contiguous and array.flags.aligned):
            return array
        copy = self.packed(array, "plain", array.shape, lambda out: np.copyto(out, array), array.dtype).storage.array
        assert copy is not None
        return copy


def _digest(array: np.ndarray) -> Hashable:
    """Hash the elements in memory order, so that a transposed view need not be copied."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    data = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
    return blake3(data.data).digest(), array.dtype, array.shape, tuple(order)
