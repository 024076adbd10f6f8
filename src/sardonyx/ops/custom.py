"""Users' operators. They are given to a session, and never enter the registry."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, override

import numpy as np
import onnx_ir as ir

from ..errors import Fail, InvalidArgument
from ..tensors.tensor import Tensor
from .registry import Call, Operator, defined_operator, fit
from .tracer import Tracer


@dataclass(frozen=True)
class _Custom:
    domain: str
    name: str
    function: Callable[..., Any]
    _: KW_ONLY
    since: int = 1
    until: int | None = None  # the last opset that it serves
    pack: Callable[..., Any] | None = None
    random: bool = False

    def __post_init__(self) -> None:
        if self.domain in ("", "ai.onnx"):
            raise InvalidArgument(f"the custom operator {self.name!r} needs a domain of its own")
        if self.until is not None and self.until < self.since:
            raise InvalidArgument(f"the opsets {self.since} to {self.until} of {self.name!r} are an empty range")
        inspect.signature(self.function)  # nodes are checked against it, so it must have one

    def bind(self, node: ir.Node, opset: int) -> Call | None:
        in_range = self.since <= opset and (self.until is None or opset <= self.until)
        return self._call(node) if in_range and (node.domain, node.op_type) == (self.domain, self.name) else None

    def _call(self, node: ir.Node) -> Call:
        raise NotImplementedError

    def _operator(self, function: Callable[..., Any], host: bool = False, random: bool = False) -> Operator:
        random |= self.random
        return Operator(self.domain, self.name, self.since, function, host, random=random, pack=self.pack)


def _returning(function: Callable[..., Any], *kinds: type) -> Callable[..., Any]:
    """Wrap `function`, keeping its signature, to check that its results are of these kinds."""

    @functools.wraps(function)
    def checked(*inputs: Any, **keywords: Any) -> Any:
        results = function(*inputs, **keywords)
        for result in results if isinstance(results, tuple) else [results]:
            if not isinstance(result, kinds):
                raise Fail(f"its function returned {type(result).__name__}, not {kinds[0].__name__}")
        return results

    return checked


class NumpyOperator(_Custom):
    """`function(*arrays, **attributes)` returns an array or a tuple of them. Python calls it in each run.

    With `pack`, it also takes the keyword `packed`: the result of `pack(*constants, **attributes)`, which is called
    once for each node, with None for each input that is not constant. A `random` operator is never folded.
    """

    @override
    def _call(self, node: ir.Node) -> Call:
        return fit(node, self._operator(_returning(self.function, np.ndarray, np.generic, list, dict), host=True))


class CompiledOperator(_Custom):
    """Like `NumpyOperator`, but `function` maps symbolic tensors to tensors, which are compiled and fused."""

    @override
    def _call(self, node: ir.Node) -> Call:
        return fit(node, self._operator(_returning(self.function, Tensor)))


@dataclass(frozen=True, kw_only=True)
class ExtendedOperator(_Custom):
    """Takes the inputs and attributes of the built-in operator `base`, as of `base_opset`.

    `function(*inputs, base, **attributes)` is given that operator to call, with the node's attributes as its defaults.
    Both work on tensors, or on arrays if the built-in one is a NumPy function.
    """

    base: str
    base_opset: int
    base_domain: str = ""

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self._base()

    def _base(self) -> Operator:
        operator = defined_operator(self.base_domain, self.base, self.base_opset)
        if operator is None:
            raise InvalidArgument(f"there is no built-in {self.base!r} at opset {self.base_opset} to extend")
        return operator

    @override
    def _call(self, node: ir.Node) -> Call:
        built_in = fit(node, self._base())
        original = built_in.operator

        def traced(*inputs: Any, tracer: Tracer | None, **keywords: Any) -> Any:
            def base(*arguments: Any, **changes: Any) -> Any:
                call = Call(original, {**built_in.attributes, **changes})
                results = call.evaluate(arguments) if original.host else call.lower(arguments, tracer)
                return results[0] if len(results) == 1 else tuple(results)

            keywords.pop("outputs", None)
            return self.function(*inputs, base=base, **keywords)

        function = traced if original.traces else lambda *inputs, **keywords: traced(*inputs, tracer=None, **keywords)
        return Call(self._operator(function, original.host, original.random), built_in.attributes)
