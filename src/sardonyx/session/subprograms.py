"""Cache programs with control flow, whose subprograms are compiled only as runs enter them."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from ..runtime.executable import Executable
from ..runtime.interpreter import LoadedProgram
from ..runtime.program import HostCall, Program, Variants
from ..runtime.segment import Mismatch, Settings

_MOST_STORES = 8  # A loop's body may need a new variant in every iteration.


def _with_attributes(program: Program, change: Callable[[Any], Any]) -> Program:
    steps = (
        replace(step, attributes={name: change(x) for name, x in step.attributes.items()})
        if isinstance(step, HostCall)
        else step
        for step in program.steps
    )
    return replace(program, steps=tuple(steps))


def has_any(program: Program) -> bool:
    calls = (step for step in program.steps if isinstance(step, HostCall))
    return any(isinstance(x, Executable) for call in calls for x in call.attributes.values())


class Recorder:
    """Stores a program as plain data, and does so again whenever one of its subprograms gains a variant."""

    def __init__(self, loaded: LoadedProgram, store: Callable[[Program], None]) -> None:
        self._loaded, self._store = weakref.ref(loaded), store  # Its subprograms refer to this object.
        self._stores = 0

    def store(self) -> None:
        if (loaded := self._loaded()) and self._stores < _MOST_STORES:
            self._stores += 1
            self._store(_with_attributes(loaded.program, self._watched))

    def _watched(self, attribute: Any) -> Any:
        if not isinstance(attribute, Executable):
            return attribute
        attribute.on_growth = self.store
        return Variants(tuple(_with_attributes(variant.program, self._watched) for variant in attribute.variants))


def revived(program: Program, settings: Settings) -> LoadedProgram:
    """Load a cached program. Its subprograms cannot compile, so a run that needs a new variant raises `Mismatch`."""

    def runnable(attribute: Any) -> Any:
        if not isinstance(attribute, Variants):
            return attribute
        executable = Executable(_refuse)
        executable.variants = tuple(revived(variant, settings) for variant in attribute.programs)
        return executable

    return LoadedProgram(_with_attributes(program, runnable), settings)


def _refuse(*_: object) -> NoReturn:
    raise Mismatch
