"""A graph and the programs compiled from it."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..cpu.assemble import Backend
from ..cpu.machine import debug_level
from ..ops.registry import CustomOperator
from ..ops.tracer import NeedsData, Subprogram
from ..plan.dtypes import is_native
from ..ports import Port
from ..runtime.interpreter import LoadedProgram
from ..runtime.native import REMEMBERED_SHAPES, Launch, Mismatch, Settings, Timing
from .lowering import Body, Lowering
from .recorder import Recorder

MAX_VARIANTS = 16


class Executable:
    """Runs the first variant whose guards hold, or compiles another. `ports` describes each of the body's inputs.

    `launches` has, by `signature`, the inputs that were served before by a single native call.
    """

    def __init__(
        self,
        body: Body,
        ports: Sequence[Port],
        backend: Backend,
        settings: Settings,
        custom: Sequence[CustomOperator] = (),
        nested: bool = False,
    ) -> None:
        self._body, self._ports, self._backend, self._settings, self._custom = body, ports, backend, settings, custom
        self._nested = nested
        self._lock = threading.Lock()
        self.variants: tuple[LoadedProgram, ...] = ()
        self.launches: dict[Hashable, Launch] = {}

    def compile_ahead(self) -> None:
        """Compile now, if no run is needed to learn any size."""
        with self._lock, contextlib.suppress(NeedsData):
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
                        return variant.run(inputs, profile, into)
                    self._remember(key, launch)
                    break
                except Mismatch:
                    if profile:
                        profile.clear()
            else:
                with self._lock:
                    if self.variants is variants and (outputs := self._trace(inputs, profile)) is not None:
                        return outputs
        return launch.run(inputs, profile, into)

    def _remember(self, key: Hashable, launch: Launch) -> None:
        if len(self.launches) >= REMEMBERED_SHAPES:
            self.launches.clear()
        if key is not None:
            self.launches[key] = launch

    def _nest(self, body: Body, ports: Sequence[Port]) -> Subprogram:
        return Executable(body, ports, self._backend, self._settings, self._custom, nested=True).run

    def _trace(self, inputs: Sequence[Any] | None, profile: list[Timing] | None) -> list[Any] | None:
        began = time.perf_counter()
        lowering = Lowering(self._nest, self._custom)
        recorder = Recorder(self._backend, self._settings, len(self._ports), inputs, lowering.live, profile)
        lowering.recorder = recorder
        given = [_admit(recorder, slot, port) for slot, port in enumerate(self._ports)]
        program, outputs = recorder.finish(self._body(lowering, given), detached=not self._nested)
        self.launches.clear()  # they would keep a dropped variant's code alive
        self.variants = (program, *self.variants[: MAX_VARIANTS - 1])
        if debug_level() >= 1:
            print(f"compiled variant {len(self.variants)} in {time.perf_counter() - began:.2f} s", file=sys.stderr)
        return outputs


def signature(inputs: Sequence[Any]) -> Hashable:
    """The shapes and types of `inputs`, or None unless all are arrays."""
    parts: list[Any] = []
    for value in inputs:
        if type(value) is not np.ndarray:
            return None
        parts += value.shape, value.dtype
    return tuple(parts)


def _admit(recorder: Recorder, slot: int, port: Port) -> Any:
    if port.is_tensor and port.dtype is not None and is_native(port.dtype) and port.shape is not None:
        sizes = [size for size in port.shape if isinstance(size, int)]
        if len(sizes) == len(port.shape):
            return recorder.declared(slot, port.dtype, sizes)
    return recorder.admit(slot, port.shape)
