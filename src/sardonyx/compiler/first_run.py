"""The run that a program is compiled for. It advances only when the compiler needs data, and finishes afterwards."""

from collections.abc import Sequence
from typing import Any

from ..runtime.interpreter import Action, LoadedProgram, load_step
from ..runtime.program import Drop, Program, Step
from ..runtime.segment import Settings, Timing
from ..runtime.system.mapping import stowing


class FirstRun:
    def __init__(self, inputs: Sequence[Any], settings: Settings, profile: list[Timing] | None = None) -> None:
        self._slots, self._sizes = dict(enumerate(inputs)), list[int]()
        self._settings, self._profile = settings, profile
        self._done: dict[int, Action] = {}  # The steps that have run are known by their identity.

    def peek(self, slot: int, steps: Sequence[Step]) -> Any:
        """Returns what is in a slot after `steps`."""
        for step in steps[len(self._done) :] if slot not in self._slots else ():
            self._done[id(step)] = action = load_step(step, self._settings)
            with stowing(None):  # A run's data never reaches the disk.
                action(self._slots, self._sizes, self._profile)
        return self._slots[slot]

    def load(self, program: Program) -> LoadedProgram:
        actions = [self._done.get(id(step)) or load_step(step, self._settings) for step in program.steps]
        return LoadedProgram(program, self._settings, actions)

    def finish(self, loaded: LoadedProgram) -> list[Any]:
        """Run the steps that remain, and return the outputs."""
        for step, action in zip(loaded.program.steps, loaded.actions, strict=True):
            if isinstance(step, Drop) or id(step) not in self._done:
                action(self._slots, self._sizes, self._profile)
        return [self._slots[slot] for slot in loaded.program.outputs]
