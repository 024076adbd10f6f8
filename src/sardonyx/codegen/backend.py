"""What the compiler asks of a kind of processor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ..plan.kernels import Kernel
from ..runtime.program import LinkedSegment
from ..symbolic.guards import Guard
from ..tensors.tensor import Tensor

type TakeGuards = Callable[[], Sequence[Guard]]  # Generating code can add guards, so a backend takes them itself.


class Backend(Protocol):
    @property
    def optimizing(self) -> bool: ...

    @property
    def rounds_float16(self) -> bool:
        """Whether each operator's float16 result is rounded, so that it can stay float16 in memory and in products."""

    @property
    def host(self) -> "Backend":
        """The CPU's backend, which computes the tensors that this one does not support."""

    def supports(self, tensor: Tensor) -> bool: ...

    def compile(
        self, kernels: Sequence[Kernel], outputs: Mapping[int, Tensor], take_guards: TakeGuards
    ) -> LinkedSegment | None:
        """Returns a segment that checks the guards and fills the slots in `outputs`, or None if there are neither."""
