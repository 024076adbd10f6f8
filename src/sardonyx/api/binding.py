"""Inputs and outputs that are bound to a session once, and may lie in the caller's own memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..cuda.runtime.arrays import DeviceArray
from ..runtime.interpreter import detach, is_tensor
from ..session.values import Array, OrtValue, array_at, memory_of, overwrite

if TYPE_CHECKING:
    from ..cuda.runtime.memory import Memory

type Run = Callable[[Sequence[str], Mapping[str, Any], Mapping[str, Any]], list[Any]]


class Session(Protocol):
    """What a binding needs of an `InferenceSession`."""

    def get_inputs(self) -> Sequence[Any]: ...
    def get_overridable_initializers(self) -> Sequence[Any]: ...


class IOBinding:
    """Mistakes raise `RuntimeError`, as in ONNX Runtime."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._input_names = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Array | Memory | None] = {}  # Unless it is an array, each run allocates.
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        if not isinstance(arr_on_cpu, np.ndarray):
            raise RuntimeError(f"the input {name!r} must be bound to a NumPy array, not {type(arr_on_cpu).__name__}")
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        array = array_at(buffer_ptr, shape, element_type, memory_of(device_type, device_id))
        self.bind_ortvalue_input(name, OrtValue(array))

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
        """Without `buffer_ptr`, each run gives a new value on the device."""
        memory = memory_of(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name], self._outputs[name] = memory, OrtValue(None)
            return
        if element_type is None or shape is None:
            raise ValueError("an output that is bound to a pointer needs `element_type` and `shape` too")
        self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, shape, element_type, memory)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if isinstance(ortvalue.tensor, np.ndarray) and not ortvalue.tensor.flags.writeable:
            raise RuntimeError(f"the output {name!r} cannot be bound to read-only memory")
        self._targets[name], self._outputs[name] = ortvalue.tensor, ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy() if x.device_name() == "cuda" else detach(x.contents) for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all the work on each card that holds an input."""
        for device in {x.device for x in self._inputs.values() if isinstance(x, DeviceArray)}:
            with device:
                device.synchronize()

    def synchronize_outputs(self) -> None:
        """A run returns only once its outputs are written."""

    def fill(self, run: Run) -> None:
        """Fill the bound outputs by `run(output_names, feed, arrays_to_write_to)`."""
        if not self._targets:
            raise RuntimeError("no output is bound")
        targets, indirect = self._targets, self._indirect()
        direct = {name: x for name, x in targets.items() if name not in indirect}
        for (name, target), result in zip(targets.items(), run(list(targets), self._inputs, direct), strict=True):
            if not isinstance(target, Array):
                misplaced = isinstance(result, np.ndarray) and is_tensor(result)
                self._outputs[name] = OrtValue(target.copy_of(result) if target and misplaced else result)
            elif result is not target:
                _copy(name, result, target)

    def _indirect(self) -> set[str]:
        """Kernels assume that an output is in C order and overlaps nothing, so any other is written after the run."""
        outputs = {name: x for name, x in self._targets.items() if isinstance(x, np.ndarray)}
        found = {name for name, array in outputs.items() if not array.flags.carray}
        inputs = (x for value in self._inputs.values() for x in (value if isinstance(value, list) else [value]))
        arrays = [*outputs.items(), *(("", x) for x in inputs if isinstance(x, np.ndarray))] if outputs else []
        reach, furthest = 0, ""
        for (start, end), name in sorted((byte_bounds(array), name) for name, array in arrays if array.size):
            if start < reach:
                found |= {name, furthest}
            if end > reach:
                reach, furthest = end, name
        return found


def _copy(name: str, result: Any, target: Array) -> None:
    if not isinstance(result, Array):
        raise RuntimeError(f"the output {name!r} is not a tensor, so it cannot be bound to memory")
    if (result.dtype, result.shape) != (target.dtype, target.shape):
        raise RuntimeError(
            f"the output {name!r} is {result.dtype} of shape {list(result.shape)}, "
            f"but it is bound to {target.dtype} of shape {list(target.shape)}"
        )
    overwrite(target, result)
