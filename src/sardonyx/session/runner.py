"""A model with its options applied and its programs compiled: what a session runs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..cuda import open_device
from ..cuda.runtime.arrays import DeviceArray
from ..errors import InvalidArgument
from ..ports import Port
from ..runtime.abi import MAX_THREADS
from ..runtime.executable import Executable, signature
from ..runtime.interpreter import for_native_code
from ..runtime.pool import default_threads
from ..runtime.segment import Settings, Timing
from ..runtime.system.locks import Lock
from . import feeds
from .options import SessionOptions
from .program_source import ProgramSource
from .values import OrtValue

MAX_OVERRIDING = 8  # Programs are kept for this many sets of overridden initialisers.


class Runner:
    def __init__(
        self, source: str | os.PathLike[str] | bytes, options: SessionOptions, card: int | None = None
    ) -> None:
        self.card, self.settings = card, _settings(options, card)
        self.program_source = ProgramSource(source, options, self.settings)
        interface = self.program_source.interface
        self.inputs = {port.name: port for port in interface.inputs}
        self.overridable = {port.name: port for port in interface.overridable}
        self.outputs = interface.outputs
        self._names = tuple(self.inputs)
        self._lock = Lock()
        self._overriding: dict[tuple[str, ...], Executable] = {}
        self.usual = Executable(self.program_source.usual)
        self.usual.compile_ahead()

    def run(
        self,
        feed: Mapping[str, Any],
        profile: list[Timing] | None = None,
        into: Sequence[np.ndarray | None] | None = None,
    ) -> list[Any]:
        """Returns every output. See `Executable.run` for `into`."""
        # Only checked inputs are remembered, so arrays of the same shapes and types need no second look.
        arrays = feeds.plain_arrays(self._names, feed)
        if arrays is not None and (launch := self.usual.launches.get(signature(arrays))):
            return launch.run(arrays, profile, into)
        if self.settings.device and (outputs := self._run_on_card(feed, profile, into)) is not None:
            return outputs
        ports = list(self.inputs.values())
        if feed.keys() != self.inputs.keys():
            self.require_inputs(feed)
            feed = {name: value for name, value in feed.items() if value is not None}
            for name in feed:
                if name not in self.inputs and name not in self.overridable:
                    raise InvalidArgument(f"the model has no input {name!r}: its inputs are {list(self.inputs)}")
            ports += (port for name, port in self.overridable.items() if name in feed)
        inputs = [feeds.checked(port, feed.get(port.name)) for port in ports]
        executable = self._overriding_executable(ports) if len(ports) > len(self.inputs) else self.usual
        return executable.run(inputs, profile, into)

    def run_bound(self, feed: Mapping[str, Any], profile: list[Timing] | None, into: Sequence[Any] | None) -> list[Any]:
        """Like `run`, but an entry of `into` may also be on a GPU, or be a GPU's `Memory`. Any may go unused."""
        if self.settings.device and (outputs := self._run_on_card(feed, profile, into)) is not None:
            return outputs
        return self.run(feed, profile, [x if isinstance(x, np.ndarray) else None for x in into or ()])

    def _run_on_card(
        self, feed: Mapping[str, Any], profile: list[Timing] | None, into: Sequence[Any] | None
    ) -> list[Any] | None:
        """Returns None unless one launch on the GPU serves this feed. Otherwise tensors go through the host."""
        if feed.keys() != self.inputs.keys():
            return None
        values = [x.contents if isinstance(x := feed[name], OrtValue) else x for name in self._names]
        if not all(type(value) in (np.ndarray, DeviceArray) for value in values):
            return None
        if (launch := self.usual.device_launch(values)) is None:
            return None
        return launch.run([x if isinstance(x, DeviceArray) else for_native_code(x) for x in values], profile, into)

    def release_memory(self) -> None:
        self.settings.memory.release()
        if self.settings.device:
            self.settings.device.release()

    def require_inputs(self, feed: Mapping[str, Any]) -> None:
        absent = self.inputs.keys() - feed.keys()
        missing = [name for name, port in self.inputs.items() if name in absent and "optional(" not in port.type]
        if missing:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def _overriding_executable(self, ports: Sequence[Port]) -> Executable:
        names = tuple(port.name for port in ports)
        with self._lock:
            executable = self._overriding.pop(names, None) or Executable(self.program_source.tracing(ports))
            self._overriding[names] = executable
            if len(self._overriding) > MAX_OVERRIDING:
                del self._overriding[next(iter(self._overriding))]  # It is the least recently used.
        return executable


def _settings(options: SessionOptions, card: int | None) -> Settings:
    threads, device = options.intra_op_num_threads, None
    if card is not None:
        from ..cuda.runtime.launch import Provider

        device = Provider(open_device(card), tuning=not options.use_deterministic_compute)
    return Settings(
        threads=min(threads, MAX_THREADS) if threads > 0 else default_threads(),
        flush_denormals=options.config.get("session.set_denormal_as_zero") == "1",
        spinning=options.config.get("session.intra_op.allow_spinning") != "0",
        device=device,
    )
