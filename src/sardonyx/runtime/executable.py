"""The programs compiled from one graph. This module imports none of the compiler, so that a cache hit need not."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .interpreter import LoadedProgram
from .randomness import Attempt
from .segment import REMEMBERED_SHAPES, Launch, Mismatch, Timing
from .system.locks import Lock

type Traced = tuple[LoadedProgram, Callable[[], list[Any]] | None]  # It may come with the rest of a run that it began.
type Trace = Callable[[Sequence[Any] | None, list[Timing] | None], Traced | None]

MAX_VARIANTS = 16


class Executable:
    """Runs the oldest variant whose guards hold, so that an input keeps its bits, or else asks `trace` for another.

    `launches` remembers, by `signature`, inputs that one native call serves. `on_growth` is told of each new variant.
    """

    def __init__(self, trace: Trace) -> None:
        self._new_variant = trace
        self._lock = Lock()
        self.variants: tuple[LoadedProgram, ...] = ()
        self.launches: dict[Hashable, Launch] = {}
        self.on_growth: Callable[[], None] | None = None

    def compile_ahead(self) -> None:
        """Compile now, if no run is needed to learn any size."""
        with self._lock:
            self._trace(None, None)

    def run(
        self,
        inputs: Sequence[Any],
        profile: list[Timing] | None = None,
        into: Sequence[np.ndarray | None] | None = None,
    ) -> list[Any]:
        """An output may be written to its array in `into`, which must overlap nothing else that the run is given."""
        key = signature(inputs)
        launch = self.launches.get(key)
        while launch is None:
            variants = self.variants
            for variant in variants:
                try:
                    launch = variant.prepare(inputs)
                    if launch is None:
                        with Attempt(Mismatch):
                            return variant.run(inputs, profile, into)
                    self._remember(key, launch)
                    break
                except Mismatch:
                    if profile:
                        profile.clear()
            else:
                with self._lock:
                    finish = self._trace(inputs, profile) if self.variants is variants else None
                if finish:
                    return finish()
        return launch.run(inputs, profile, into)

    __call__ = run

    def device_launch(self, tensors: Sequence[Any]) -> Any:
        """Returns the one GPU launch that serves tensors of these shapes and types, if a compiled variant has any."""
        key = tuple(part for tensor in tensors for part in (tensor.shape, tensor.dtype))
        launch = self.launches.get(key)
        if launch is None:
            stand_ins = [np.broadcast_to(np.empty((), tensor.dtype), tensor.shape) for tensor in tensors]
            for variant in self.variants:
                with contextlib.suppress(Mismatch):
                    if launch := variant.prepare(stand_ins):
                        self._remember(key, launch)
                    break
        return None if isinstance(launch, Launch) else launch  # A CPU launch needs its tensors on the host.

    def _remember(self, key: Hashable, launch: Launch) -> None:
        if len(self.launches) >= REMEMBERED_SHAPES:
            self.launches.clear()
        if key is not None:
            self.launches[key] = launch

    def _trace(self, inputs: Sequence[Any] | None, profile: list[Timing] | None) -> Callable[[], list[Any]] | None:
        traced = self._new_variant(inputs, profile)
        if traced is None:
            return None
        program, finish = traced
        self.launches.clear()  # They would keep a dropped variant's code alive.
        self.variants = (*self.variants[1 - MAX_VARIANTS :], program)
        if self.on_growth:
            self.on_growth()
        return finish


def signature(inputs: Sequence[Any]) -> Hashable:
    """Returns the shapes and types of `inputs`, or None unless all are arrays."""
    parts: list[Any] = []
    for value in inputs:
        if type(value) is not np.ndarray:
            return None
        parts += value.shape, value.dtype
    return tuple(parts)
