"""A session's Chrome trace."""

import contextlib
import datetime
import itertools
import json
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import Fail
from ..runtime.segment import Timing
from .environment import CPU_PROVIDER, CUDA_PROVIDER

_MAX_EVENTS = 1_000_000


class ChromeTrace:
    """Times are on the clock of `time.monotonic`."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._prefix, self._origin = prefix, time.monotonic()
        self._events: list[dict[str, Any]] = []

    def _add(self, category: str, name: str, start: float, seconds: float, **arguments: Any) -> None:
        if len(self._events) < _MAX_EVENTS:
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            span = {"ts": round((start - self._origin) * 1e6), "dur": round(seconds * 1e6)}
            self._events.append({"cat": category, "name": name, "ph": "X", **place, **span, "args": arguments})

    def add_phase(self, name: str, start: float) -> None:
        """Record a phase that began at `start` and has just ended."""
        self._add("Session", name, start, time.monotonic() - start)

    def add_kernels(self, timings: Iterable[Timing]) -> None:
        """A kernel is named for the first of the nodes that were fused into it."""
        for timing in timings:
            first = timing.origins[0] if timing.origins else timing.label
            self._add(
                "Node",
                f"{first}_kernel_time",
                timing.start,
                timing.seconds,
                op_name=first.split()[0],
                provider=CUDA_PROVIDER if timing.on_device else CPU_PROVIDER,
                kernel=timing.label,
                nodes=timing.origins,
                flops=timing.flops,
                bytes=timing.bytes,
            )

    def save(self) -> str:
        """Write the trace to a new file, and return its path."""
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        for number in itertools.count():
            path = f"{self._prefix}_{stamp}{f'_{number}' if number else ''}.json"
            try:
                with contextlib.suppress(FileExistsError), Path(path).open("x") as file:
                    json.dump(list(self._events), file)
                    break
            except OSError as error:
                raise Fail(f"cannot write the profile {path!r}: {error.strerror}") from error
        return path
