"""Programs with control flow, to the cache and back. Their subprograms are compiled only as runs enter them."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from ..runtime.executable import Executable
from ..runtime.interpreter import LoadedProgram
from ..runtime.program import HostCall, Program, Variants
from ..runtime.segment import Mismatch, Settings

_MOST_STORES = 8  # a body may need a new variant in every trip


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


def keep_stored(loaded: LoadedProgram, store: Callable[[Program], None]) -> None:
    """Store it as plain data now, and again whenever one of its subprograms gains a variant."""
    _Keeper(loaded, store).store()


class _Keeper:
    def __init__(self, loaded: LoadedProgram, store: Callable[[Program], None]) -> None:
        self._loaded, self._store = weakref.ref(loaded), store  # its subprograms refer to this object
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
    """Its subprograms cannot compile. A run that needs more of one is a `Mismatch` of the whole program."""

    def runnable(attribute: Any) -> Any:
        if not isinstance(attribute, Variants):
            return attribute
        executable = Executable(_refuse)
        executable.variants = tuple(revived(variant, settings) for variant in attribute.programs)
        return executable

    return LoadedProgram(_with_attributes(program, runnable), settings)


def _refuse(*_: object) -> NoReturn:
    raise Mismatch
