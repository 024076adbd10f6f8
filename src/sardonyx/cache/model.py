"""The cache as one session sees it: the programs of one model file under one set of options."""

import atexit
import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..image import OWN_FILE, Extent, ModelImage
from ..ports import Interface
from ..runtime.program import HostCall, Program, Variants
from ..runtime.system.mapping import Span, copied
from . import entry, folder, lifetime
from .encoding import NotPlainData
from .identity import digest, file_at, file_digests, software_digest

NEAR = 4  # A program suits inputs up to this many times larger or smaller than those it was compiled for.
_MOST_IN_MEMORY = 1 << 30  # Weights of up to this many bytes are copied to memory, which fills faster than a disk.
_TABLE_BYTES = 1 << 15  # Every program has some tables and scalars, which do not count as weights.

_SOFTWARE: str | None = None
with contextlib.suppress(OSError):
    _SOFTWARE = software_digest()  # It is taken now, while the files are still those that were imported.


class CachedModel:
    """`interface` is None on a miss, and `find_locations` then names the model's external data.

    Making one raises `OSError` if the cache or the model's files cannot be used. Later trouble goes to `report`.
    A program's `scale` is the number of input elements that it was compiled for, or None if it needed no run.
    With `keep`, the entry stays when the model's files have gone.
    """

    def __init__(
        self,
        path: Path,
        options: object,
        find_locations: Callable[[Path], Sequence[str]],
        report: Callable[[str], None],
        keep: bool = False,
    ) -> None:
        self._folder, self._limit, self._report = folder.location(), folder.size_limit(), report
        if _SOFTWARE is None:
            raise OSError("Sardonyx's source files cannot be read")
        with contextlib.suppress(FileNotFoundError):
            folder.require_private(self._folder.stat(), self._folder)
        self._path = path.absolute()
        self.digests = file_digests(self._path, [OWN_FILE])
        # External data is part of the key, so for a model that has any, a first entry only names its files.
        self._first_key = self._key = digest(_SOFTWARE, self.digests, options)
        wait_for_writes(self._first_key)
        self._entry = self._open()
        self._locations: Sequence[str] = self._entry.header[0] if self._entry else find_locations(self._path)
        if self._locations:
            self.digests |= file_digests(self._path, self._locations)
            self._key = digest(self._first_key, self.digests)
            self._entry = self._open()
        self._owner = () if keep else lifetime.owner_of(file_at(self._path, location) for location in self.digests)
        self._is_temporary = lifetime.is_temporary(self._owner)
        if self._entry and not self._is_temporary:  # The model may have been moved or downloaded again.
            for key in {self._first_key, self._key}:
                with contextlib.suppress(OSError):
                    lifetime.claim(self._place(key), self._owner)
        lifetime.sweep(self._folder)
        self.interface: Interface | None = self._entry.header[1] if self._entry else None
        self._labels = self._entry.labels if self._entry else []
        self._offered = {position: scale for position, scale in enumerate(self._labels) if scale != entry.IMAGE}
        self.awaits_run = any(scale is not None for scale in self._offered.values())
        self._problem = ""

    def _place(self, key: str) -> Path:
        return self._folder / f"{key}.entry"

    def _open(self) -> entry.Entry | None:
        try:
            opened = entry.Entry(self._place(self._key))
        except FileNotFoundError:
            return None
        except entry.Damaged as error:
            self._report(str(error))
            return None
        opened.borrow(self._read)
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(opened.path)  # Eviction goes by this time.
        return opened

    def _read(self, extents: Sequence[Extent]) -> list[np.ndarray]:
        files = {location: file_at(self._path, location) for location in {x.location for x in extents}}
        spans = [Span(files[location], offset, size) for location, offset, size in extents]
        return copied(spans, self._path if sum(x.size for x in extents) > _MOST_IN_MEMORY else None)

    def take(self, scale: int | None) -> Program | None:
        """Returns the stored program that best suits this scale. Each is given once, as its guards may still fail."""

        def distance(position: int) -> float:
            stored = self._offered[position]
            if stored is None or scale is None:
                return 0 if stored is None else math.inf
            return max(stored + 1, scale + 1) / min(stored + 1, scale + 1)

        position = min(self._offered, key=distance, default=None)
        if self._entry is None or position is None or distance(position) > NEAR:
            return None
        del self._offered[position]
        return self._value(position)

    def image(self) -> ModelImage | None:
        """Returns the model as it was when the session began, to compile from after a hit."""
        return self._value(self._labels.index(entry.IMAGE)) if entry.IMAGE in self._labels else None

    def _value(self, position: int) -> Any:
        assert self._entry
        try:
            return self._entry.value(position)
        except entry.Damaged as error:
            self._report(str(error))
            self._offered.clear()
            return None

    def store(self, interface: Interface, image: ModelImage, scale: int | None, program: Program) -> None:
        """Write the program in a thread that the interpreter joins at exit."""
        _sweep_at_exit(self._folder)
        earlier = _writers(self._first_key)

        def write() -> None:
            while earlier:  # Writers of the same key take turns.
                earlier.pop().join()
            self._write(interface, image, scale, program)

        with contextlib.suppress(RuntimeError):  # There are no more threads, or the interpreter is exiting.
            threading.Thread(target=write, name=f"sardonyx-cache {self._first_key}", daemon=False).start()

    def wait(self) -> str:
        """Wait until all is written, and return why a program was not stored, if any was not."""
        wait_for_writes(self._first_key)
        return self._problem

    def _write(self, interface: Interface, image: ModelImage, scale: int | None, program: Program) -> None:
        try:
            if _calls_users_function(program):
                raise NotPlainData("the program calls a user's function")
            addition = entry.Addition([(scale, program)], image, scale is not None or bool(interface.overridable))
            if self._is_temporary and addition.array_bytes() > _TABLE_BYTES:
                raise OSError("the model lies in a temporary folder, so its weights are not kept")
            if file_digests(self._path, self.digests) != self.digests or software_digest() != _SOFTWARE:
                raise OSError("the model's files or Sardonyx's own changed while it was compiled")
            header = self._locations, interface, str(self._path)
            entry.add(self._place(self._key), header, addition, self._limit, self._owner)
            if self._locations:
                first = self._place(self._first_key)
                entry.add(first, (self._locations, None, None), entry.Addition([]), self._limit, self._owner)
        except (OSError, MemoryError, NotPlainData, entry.Damaged) as error:
            self._problem = "another process is writing the entry" if isinstance(error, BlockingIOError) else str(error)
            self._report(f"not stored: {self._problem}")


@functools.cache
def _sweep_at_exit(location: Path) -> None:
    atexit.register(lifetime.sweep, location)


def _calls_users_function(program: Program) -> bool:
    calls = [step for step in program.steps if isinstance(step, HostCall)]
    nested = (p for call in calls for x in call.attributes.values() if isinstance(x, Variants) for p in x.programs)
    return any(not call.function.startswith("sardonyx.") for call in calls) or any(map(_calls_users_function, nested))


def _writers(key: str) -> list[threading.Thread]:
    return [x for x in threading.enumerate() if x.name.startswith(f"sardonyx-cache {key}") and x.is_alive()]


def wait_for_writes(key: str = "") -> None:
    for writer in _writers(key):
        writer.join()


def describe(path: Path) -> tuple[str, int] | None:
    """Returns the model that an entry was last written for and its number of programs, if it has readable ones."""
    try:
        opened = entry.Entry(path)
    except (OSError, entry.Damaged):
        return None
    return (opened.header[2], len(opened.labels) - opened.labels.count(entry.IMAGE)) if opened.labels else None
