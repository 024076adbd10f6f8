"""Compile a graph for one run's inputs."""

import functools
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..codegen.backend import Backend
from ..llvm.toolchain import debug_level
from ..ops.registry import CustomOperator
from ..ops.tracer import NeedsData
from ..ports import Port
from ..runtime.control import Subprogram
from ..runtime.executable import Executable, Traced
from ..runtime.interpreter import LoadedProgram
from ..runtime.program import Program
from ..runtime.segment import Settings, Timing
from ..runtime.system.mapping import Stowage, stowing
from ..symbolic.dtypes import is_native
from .first_run import FirstRun
from .lowering import Body, Lowering
from .recorder import Recorder


@dataclass(frozen=True)
class Tracing:
    """The `Trace` of an `Executable`. `ports` describes each of the body's inputs."""

    body: Body
    ports: Sequence[Port]
    backend: Backend
    settings: Settings
    custom: Sequence[CustomOperator] = ()
    stowage: Stowage | None = None
    nested: bool = False

    def __call__(self, inputs: Sequence[Any] | None, profile: list[Timing] | None) -> Traced | None:
        if inputs is None:
            try:
                return LoadedProgram(self.compile(None), self.settings), None
            except NeedsData:
                return None
        run = FirstRun(inputs, self.settings, profile)
        loaded = run.load(self.compile(run))
        return loaded, functools.partial(run.finish, loaded)

    def compile(self, run: FirstRun | None) -> Program:
        """Without a `run`, it raises `NeedsData` if any size is free."""
        began = time.perf_counter()
        lowering = Lowering(self._nest, self.custom)
        lowering.recorder = recorder = Recorder(self.backend, len(self.ports), run, lowering.live)
        try:
            with stowing(self.stowage):
                given = [_admit(recorder, slot, port, run is not None) for slot, port in enumerate(self.ports)]
                program = recorder.finish(self.body(lowering, given), detached=not self.nested)
        finally:
            del lowering.recorder  # A cycle would keep the weights until the collector ran.
        if debug_level() >= 1:
            print(f"compiled variant in {time.perf_counter() - began:.2f} s", file=sys.stderr)
        return program

    def _nest(self, body: Body, ports: Sequence[Port]) -> Subprogram:
        return Executable(replace(self, body=body, ports=ports, nested=True))


def _admit(recorder: Recorder, slot: int, port: Port, has_inputs: bool) -> Any:
    if port.shape == () and has_inputs:  # A feed may give a declared scalar any shape.
        return recorder.admit(slot)
    if port.is_tensor and port.dtype is not None and is_native(port.dtype) and port.shape is not None:
        sizes = [size for size in port.shape if isinstance(size, int)]
        if len(sizes) == len(port.shape):
            return recorder.declared(slot, port.dtype, sizes)
    return recorder.admit(slot, port.shape)
