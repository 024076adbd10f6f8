"""A model with its options applied and its programs compiled: what a session runs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..compiler.executable import Executable, signature
from ..errors import InvalidArgument
from ..ports import Port
from ..runtime.locks import Lock
from ..runtime.native import Settings, Timing
from ..runtime.pool import MAX_THREADS, default_threads
from . import feeds
from .options import SessionOptions
from .supplier import Supplier

MAX_OVERRIDING = 8  # sets of overridden initialisers whose programs are kept


class Runner:
    def __init__(self, source: str | os.PathLike[str] | bytes, options: SessionOptions) -> None:
        self.settings = _settings(options)
        self.supplier = Supplier(source, options, self.settings)
        interface = self.supplier.interface
        self.inputs = {port.name: port for port in interface.inputs}
        self.overridable = {port.name: port for port in interface.overridable}
        self.outputs = interface.outputs
        self._names = tuple(self.inputs)
        self._lock = Lock()
        self._overriding: dict[tuple[str, ...], Executable] = {}
        self.usual = Executable(self.supplier.usual)
        self.usual.compile_ahead()

    def run(
        self,
        feed: Mapping[str, Any],
        profile: list[Timing] | None = None,
        into: Sequence[np.ndarray | None] | None = None,
    ) -> list[Any]:
        """Every output. See `Executable.run` for `into`."""
        # Only checked inputs are remembered, so arrays of the same shapes and types need no second look.
        arrays = feeds.plain_arrays(self._names, feed)
        if arrays is not None and (launch := self.usual.launches.get(signature(arrays))):
            return launch.run(arrays, profile, into)
        ports, executable = list(self.inputs.values()), self.usual
        if feed.keys() != self.inputs.keys():
            self.require_inputs(feed)
            for name in feed:
                if name not in self.inputs and name not in self.overridable:
                    raise InvalidArgument(f"the model has no input {name!r}: its inputs are {list(self.inputs)}")
            ports += (port for name, port in self.overridable.items() if name in feed)
        inputs = [feeds.checked(port, feed.get(port.name)) for port in ports]
        if len(ports) > len(self.inputs):
            executable = self._overriding_executable(ports)
        return executable.run(inputs, profile, into)

    def require_inputs(self, feed: Mapping[str, Any]) -> None:
        absent = self.inputs.keys() - feed.keys()
        missing = [name for name, port in self.inputs.items() if name in absent and "optional(" not in port.type]
        if missing:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def _overriding_executable(self, ports: Sequence[Port]) -> Executable:
        names = tuple(port.name for port in ports)
        with self._lock:
            executable = self._overriding.pop(names, None) or Executable(self.supplier.tracing(ports))
            self._overriding[names] = executable
            if len(self._overriding) > MAX_OVERRIDING:
                del self._overriding[next(iter(self._overriding))]  # the one unused for longest
        return executable


def _settings(options: SessionOptions) -> Settings:
    threads = options.intra_op_num_threads
    return Settings(
        threads=min(threads, MAX_THREADS) if threads > 0 else default_threads(),
        flush_denormals=options.config.get("session.set_denormal_as_zero") == "1",
        spinning=options.config.get("session.intra_op.allow_spinning") != "0",
    )
