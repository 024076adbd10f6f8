"""Run a program's steps."""

import functools
import pkgutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import Error, InvalidGraph, RuntimeException
from . import cancellation
from .abi import HOST_KINDS, LARGEST_SIZE
from .program import Drop, Expect, HostCall, LinkedSegment, Match, Program, Put, Ref, Step
from .randomness import Stream
from .segment import Launch, LoadedSegment, Mismatch, Settings, Timing
from .system.resources import require_memory

type Action = Callable[[dict[int, Any], list[int], list[Timing] | None], None]

HOST_LABEL = "host"  # A profile labels host calls with this.


class LoadedProgram:
    """A program that is ready to run, from any number of threads at once. Tensors must be aligned and in C order."""

    def __init__(self, program: Program, settings: Settings, actions: Sequence[Action] | None = None) -> None:
        self.program = program
        self.actions = actions or [load_step(step, settings) for step in program.steps]
        self._only_segment = self.actions[-1] if _is_one_segment(program) else None

    def run(
        self,
        inputs: Sequence[Any],
        profile: list[Timing] | None = None,
        into: Sequence[np.ndarray | None] | None = None,
    ) -> list[Any]:
        """Returns the outputs, or raises `Mismatch`. Kernels write straight to the arrays `into`, where they fit."""
        slots, sizes, flag = dict(enumerate(inputs)), list[int](), cancellation.current.get()
        if into:
            slots.update(zip(self.program.outputs, into, strict=True))
        for action in self.actions:
            if flag is not None:
                flag.check()
            action(slots, sizes, profile)
        return [slots[slot] for slot in self.program.outputs]

    def prepare(self, inputs: Sequence[Any]) -> Launch | None:
        """Returns one launch that replaces `run` for these shapes and types, if any can. It may raise `Mismatch`."""
        if not isinstance(self._only_segment, LoadedSegment):
            return None
        slots, sizes = dict(enumerate(inputs)), list[int]()
        for action in self.actions[:-1]:
            action(slots, sizes, None)
        return self._only_segment.prepare(sizes)


def _is_one_segment(program: Program) -> bool:
    *checks, last = program.steps or [None]
    return (
        isinstance(last, LinkedSegment)
        and all(isinstance(step, Match) and not step.contents for step in checks)
        and program.outputs == tuple(output.slot for output in last.outputs)
    )


def load_step(step: Step, settings: Settings) -> Action:
    if isinstance(step, LinkedSegment):
        return LoadedSegment(step, settings)
    if isinstance(step, HostCall) and isinstance(stream := step.attributes.get("stream"), Stream):
        shared = settings.streams.setdefault((step.origin, repr(stream.seed)), stream)
        step = replace(step, attributes={**step.attributes, "stream": shared})
    return functools.partial(_ACTIONS[type(step)], step)


def is_tensor(value: Any) -> bool:
    """Whether generated code can read it: strings, complex numbers and containers stay in Python."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in HOST_KINDS


def _copied(array: np.ndarray) -> np.ndarray:
    require_memory(array.nbytes)  # A broadcast view can be larger than memory.
    return array.copy()


def for_native_code(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else _copied(array)


def detach(value: Any) -> Any:
    """Returns a copy that shares nothing changeable with inputs or constants."""
    if isinstance(value, list):
        return list(map(detach, value))
    if isinstance(value, np.ndarray):
        return _copied(value)
    return value.copy() if isinstance(value, dict) else value


def call_host(function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """Returns a host function's outputs as a list. The function gives a tuple if it has several."""
    try:
        with np.errstate(all="ignore"):
            results = function(*inputs, **attributes)
    except (Error, Mismatch):  # A stored subprogram may lack the variant for this run.
        raise
    except Exception as error:
        raise RuntimeException(f"{type(error).__name__}: {error}") from error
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
        if not isinstance(number, Ref):
            if number != value:
                raise Mismatch
        elif number.position == len(sizes) and 0 <= value <= LARGEST_SIZE:
            sizes.append(value)
        elif number.position >= len(sizes) or sizes[number.position] != value:
            raise Mismatch


def _expect(step: Expect, slots: dict[int, Any], *_: object) -> None:
    value, array = slots[step.slot], step.array
    if is_tensor(value) if array is None else (value.shape != array.shape or value.tobytes() != array.tobytes()):
        raise Mismatch


def _put(step: Put, slots: dict[int, Any], *_: object) -> None:
    slots[step.slot] = step.value


def _drop(step: Drop, slots: dict[int, Any], *_: object) -> None:
    for slot in step.slots:
        del slots[slot]


_resolve = functools.cache(pkgutil.resolve_name)


def _host_call(step: HostCall, slots: dict[int, Any], _: object, profile: list[Timing] | None) -> None:
    inputs, start = [None if slot is None else slots[slot] for slot in step.inputs], time.monotonic()
    try:
        results = call_host(_resolve(step.function), inputs, step.attributes)
    except Error as error:
        raise error.at(step.origin) from error.__cause__
    if any(slot is not None for slot in step.outputs[len(results) :]):
        raise InvalidGraph(f"{step.origin}: it has more outputs than the operator gives")
    slots.update((slot, result) for slot, result in zip(step.outputs, results, strict=False) if slot is not None)
    if profile is not None:
        profile.append(Timing(HOST_LABEL, (step.origin,), time.monotonic() - start, 0, 0, 1, start))


_ACTIONS: dict[type, Any] = {Match: _match, Expect: _expect, Put: _put, Drop: _drop, HostCall: _host_call}
