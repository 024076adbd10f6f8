"""Inputs and outputs that are bound to a session once, and may lie in the caller's own memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.interpreter import detach
from .values import OrtValue, array_at, check_device

if TYPE_CHECKING:
    from .session import InferenceSession

Run = Callable[[Sequence[str], Mapping[str, Any], Mapping[str, np.ndarray]], list[Any]]


class IOBinding:
    """Mistakes raise `RuntimeError`, as in ONNX Runtime."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._input_names = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, np.ndarray | None] = {}  # with None, each run allocates
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        if not isinstance(arr_on_cpu, np.ndarray):
            raise RuntimeError(f"the input {name!r} must be bound to a NumPy array, not {type(arr_on_cpu).__name__}")
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"the model has no input {name!r}: its inputs are {sorted(self._input_names)}")
        self._inputs[name] = ortvalue.contents

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives a new value, on the CPU."""
        if buffer_ptr is None:
            self._targets[name], self._outputs[name] = None, OrtValue(None)
            return
        if element_type is None or shape is None:
            raise ValueError("an output that is bound to a pointer needs `element_type` and `shape` too")
        check_device(device_type)
        self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, shape, element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not ortvalue.numpy().flags.writeable:
            raise RuntimeError(f"the output {name!r} cannot be bound to read-only memory")
        self._targets[name], self._outputs[name] = ortvalue.numpy(), ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [detach(value.contents) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has no stream to wait for."""

    def synchronize_outputs(self) -> None:
        """A run returns only once its outputs are written."""

    def fill(self, run: Run) -> None:
        """Fill the bound outputs by `run(output_names, feed, arrays_to_write_to)`."""
        if not self._targets:
            raise RuntimeError("no output is bound")
        targets = {name: array for name, array in self._targets.items() if array is not None}
        direct = {name: array for name, array in targets.items() if self._is_private(name, array)}
        for name, result in zip(self._targets, run(list(self._targets), self._inputs, direct), strict=True):
            if name not in targets:
                self._outputs[name] = OrtValue(result)
            elif result is not targets[name]:
                _copy(name, result, targets[name])

    def _is_private(self, name: str, target: np.ndarray) -> bool:
        """Kernels assume that an output overlaps nothing, so one that does is written after the run."""
        others = [array for other, array in self._targets.items() if other != name]
        for value in self._inputs.values():
            others += value if isinstance(value, list) else [value]
        overlaps = any(isinstance(other, np.ndarray) and np.may_share_memory(target, other) for other in others)
        return target.flags.carray and not overlaps


def _copy(name: str, result: Any, target: np.ndarray) -> None:
    if not isinstance(result, np.ndarray):
        raise RuntimeError(f"the output {name!r} is not a tensor, so it cannot be bound to memory")
    if (result.dtype, result.shape) != (target.dtype, target.shape):
        raise RuntimeError(
            f"the output {name!r} is {result.dtype} of shape {list(result.shape)}, "
            f"but it is bound to {target.dtype} of shape {list(target.shape)}"
        )
    target[...] = result
