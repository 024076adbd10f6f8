"""A graph and the programs compiled from it."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from ..cpu.assemble import Backend
from ..cpu.machine import debug_level
from ..plan.dtypes import is_native
from ..ports import Port
from ..runtime.interpreter import LoadedProgram
from ..runtime.native import Mismatch, Settings, Timing
from .lowering import Body, Lowering
from .recorder import NeedsData, Recorder

MAX_VARIANTS = 16


class Executable:
    """Runs the first variant whose guards hold, or compiles another. `ports` has an entry for each of the body's inputs."""

    def __init__(self, body: Body, ports: Sequence[Port], backend: Backend, settings: Settings) -> None:
        self._body, self._ports, self._backend, self._settings = body, ports, backend, settings
        self._lock = threading.Lock()
        self.variants: tuple[LoadedProgram, ...] = ()

    def compile_ahead(self) -> None:
        """Compile now, if no run is needed to learn any size."""
        with self._lock, contextlib.suppress(NeedsData):
            self._trace(None)

    def run(self, inputs: Sequence[Any], profile: list[Timing] | None = None) -> list[Any]:
        while True:
            variants = self.variants
            for variant in variants:
                try:
                    return variant.run(inputs, profile)
                except Mismatch:
                    if profile:
                        profile.clear()
            with self._lock:
                if self.variants is variants:
                    outputs = self._trace(inputs)
                    if outputs is not None and profile is None:
                        return outputs

    def _trace(self, inputs: Sequence[Any] | None) -> list[Any] | None:
        began = time.perf_counter()
        lowering = Lowering(lambda body, ports: Executable(body, ports, self._backend, self._settings).run)
        recorder = lowering.recorder = Recorder(self._backend, self._settings, len(self._ports), inputs, lowering.live)
        given = [_admit(recorder, slot, port) for slot, port in enumerate(self._ports)]
        program, outputs = recorder.finish(self._body(lowering, given))
        self.variants = (program, *self.variants[: MAX_VARIANTS - 1])
        if debug_level() >= 1:
            print(f"compiled variant {len(self.variants)} in {time.perf_counter() - began:.2f} s", file=sys.stderr)
        return outputs


def _admit(recorder: Recorder, slot: int, port: Port) -> Any:
    if port.is_tensor and port.dtype is not None and is_native(port.dtype) and port.shape is not None:
        sizes = [size for size in port.shape if isinstance(size, int)]
        if len(sizes) == len(port.shape):
            return recorder.declared(slot, port.dtype, sizes)
    return recorder.admit(slot, port.shape)
