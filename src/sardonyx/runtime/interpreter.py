"""Run a program's steps."""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import Error, RuntimeException
from .abi import LARGEST_SIZE
from .native import Mismatch, NativeStretch, Settings, Timing
from .program import Drop, Expect, HostCall, Match, Program, Put, Ref, Step, Stretch

Action = Callable[[dict[int, Any], list[int], list[Timing] | None], None]


class LoadedProgram:
    """A program that is ready to run, from any number of threads at once."""

    def __init__(self, program: Program, settings: Settings, actions: Sequence[Action] | None = None) -> None:
        self.program = program
        self._actions = actions or [load_step(step, settings) for step in program.steps]

    def run(self, inputs: Sequence[Any], profile: list[Timing] | None = None) -> list[Any]:
        """The outputs, or `Mismatch`. Tensors must be aligned and in C order."""
        slots, sizes = dict(enumerate(inputs)), list[int]()
        for action in self._actions:
            action(slots, sizes, profile)
        return [slots[slot] for slot in self.program.outputs]


def load_step(step: Step, settings: Settings) -> Action:
    if isinstance(step, Stretch):
        return NativeStretch(step, settings).run
    return functools.partial(_ACTIONS[type(step)], step)


def is_tensor(value: Any) -> bool:
    """Whether generated code can read it: strings, complex numbers and containers stay in Python."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc"


def for_native_code(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def detach(value: Any) -> Any:
    """A value whose arrays share no memory with inputs or constants."""
    return (
        value.copy()
        if isinstance(value, np.ndarray)
        else list(map(detach, value))
        if isinstance(value, list)
        else value
    )


def call_host(function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """A host function's outputs. It returns a tuple if it has several."""
    try:
        with np.errstate(all="ignore"):
            results = function(*inputs, **attributes)
    except (ValueError, IndexError, MemoryError) as error:
        raise RuntimeException(str(error)) from error
    results = results if isinstance(results, tuple) else (results,)
    return [for_native_code(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x for x in results]


def _match(step: Match, slots: dict[int, Any], sizes: list[int], _: object) -> None:
    array = slots[step.slot]
    if not isinstance(array, np.ndarray) or array.dtype != step.dtype:
        raise Mismatch
    found = array.ravel().tolist() if step.contents else array.shape
    if found == step.numbers:
        return
    if len(found) != len(step.numbers):
        raise Mismatch
    for number, value in zip(step.numbers, found, strict=True):
        if isinstance(number, Ref) and number.position == len(sizes) and 0 <= value <= LARGEST_SIZE:
            sizes.append(value)
        elif (sizes[number.position : number.position + 1] if isinstance(number, Ref) else [number]) != [value]:
            raise Mismatch


def _expect(step: Expect, slots: dict[int, Any], *_: object) -> None:
    value = slots[step.slot]
    if step.array is None:
        if is_tensor(value):
            raise Mismatch
    elif value.shape != step.array.shape or value.tobytes() != step.array.tobytes():
        raise Mismatch


def _put(step: Put, slots: dict[int, Any], *_: object) -> None:
    slots[step.slot] = step.value


def _drop(step: Drop, slots: dict[int, Any], *_: object) -> None:
    for slot in step.slots:
        del slots[slot]


_resolve = functools.cache(pkgutil.resolve_name)


def _host_call(step: HostCall, slots: dict[int, Any], *_: object) -> None:
    try:
        results = call_host(
            _resolve(step.function), [None if slot is None else slots[slot] for slot in step.inputs], step.attributes
        )
    except Error as error:
        raise error.at(step.origin) from error
    slots.update((slot, result) for slot, result in zip(step.outputs, results, strict=False) if slot is not None)


_ACTIONS: dict[type, Callable[..., None]] = {
    Match: _match,
    Expect: _expect,
    Put: _put,
    Drop: _drop,
    HostCall: _host_call,
}
