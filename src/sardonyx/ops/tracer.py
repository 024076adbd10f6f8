"""What an operator can ask of the compiler, if its definition takes the keyword `tracer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from ..runtime.control import Subprogram


class NeedsData(Exception):
    """A trace without inputs reached something that depends on them."""


class Tracer(Protocol):
    """Values are tensors, None, or handles to what only Python holds.

    Ask tensors for `value()` and `sizes()` before using the tracer: either may start the definition over.
    """

    def call(self, function: Callable[..., Any], inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[Any]:
        """Have each run call a module-level function with the NumPy values of `inputs`."""

    def inline(self, graph: ir.Graph, inputs: Sequence[Any], opsets: Mapping[str, int] | None = None) -> list[Any]:
        """Returns a graph's outputs, computed as part of this program."""

    def subgraph(self, graph: ir.Graph, shapes: Sequence[Sequence[Any] | None]) -> tuple[Subprogram, list[Any]]:
        """Returns a graph that a host function can call, and the outer values that it takes after its inputs.

        `shapes` has an entry for each input: the integers in it are sizes worth specialising on.
        """
