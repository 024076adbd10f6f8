"""The cache as one session sees it: the programs of one model file under one set of options."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import override

from ..errors import Fail
from ..interface import Interface
from ..runtime.program import HostCall, Program, Variants
from . import entry, folder
from .encoding import NotPlainData
from .identity import HeldFile, digest, external_digest, software_digest

NEAR = 4  # a program's algorithms suit inputs up to this many times larger or smaller than those it was compiled for


_SOFTWARE: str | None = None
with contextlib.suppress(OSError):
    _SOFTWARE = software_digest()  # now, while the files are still those that were imported


class CachedModel:
    """`interface` is None on a miss, and `find_locations` then names the model's external data.

    Making one raises `OSError` if the cache or the model's files cannot be used. Later trouble goes to `report`.
    A program's `scale` is the number of input elements that it was compiled for, or None if it needed no run.
    """

    def __init__(
        self,
        path: Path,
        options: object,
        find_locations: Callable[[Path], Sequence[str]],
        report: Callable[[str], None],
    ) -> None:
        self._folder, self._limit, self._report = folder.location(), folder.size_limit(), report
        if _SOFTWARE is None:
            raise OSError("Sardonyx's source files cannot be read")
        with contextlib.suppress(FileNotFoundError):
            folder.require_private(self._folder.stat(), self._folder)
        self._path = path.absolute()
        self._file = HeldFile(self._path)
        self._digest = self._file.digest()
        # External data is part of the key, so for a model that has any, a first entry only names its files.
        self._first_key = self._key = digest(_SOFTWARE, self._digest, options)
        wait_for_writes(self._first_key)
        self._entry = self._open()
        self._locations: Sequence[str] = self._entry.header[0] if self._entry else find_locations(self._path)
        self._external = external_digest(self._path.parent, self._locations)
        if self._locations:
            self._key = digest(self._first_key, self._external)
            self._entry = self._open()
        self.interface: Interface | None = self._entry.header[1] if self._entry else None
        self._offered = dict(enumerate(self._entry.labels if self._entry else ()))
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
        opened.mark_used()
        return opened

    def take(self, scale: int | None) -> Program | None:
        """The stored program that best suits this scale. Each is given once: its guards may yet refuse the run."""

        def distance(position: int) -> float:
            stored = self._offered[position]
            if stored is None or scale is None:
                return 0 if stored is None else math.inf
            return max(stored + 1, scale + 1) / min(stored + 1, scale + 1)

        position = min(self._offered, key=distance, default=None)
        if self._entry is None or position is None or distance(position) > NEAR:
            return None
        del self._offered[position]
        try:
            program: Program = self._entry.value(position)
        except entry.Damaged as error:
            self._report(str(error))
            self._offered.clear()
            return None
        return program

    def _is_unchanged(self) -> bool:
        try:
            same_model = HeldFile(self._path).digest() == self._digest
            return same_model and external_digest(self._path.parent, self._locations) == self._external
        except OSError:
            return False

    def reload[T](self, load: Callable[[bytes | Path], T]) -> T:
        """Load the model as it was when the session began, to compile after a hit."""
        if not self._locations:
            if (contents := self._file.contents(self._digest)) is not None:
                return load(contents)
        elif self._is_unchanged():
            loaded = load(self._path)
            if self._is_unchanged():
                return loaded
        raise Fail(
            f"this run needs code that is not in the compile cache, and {str(self._path)!r} or its external data "
            "has changed since the session was made: make a new session"
        )

    def store(self, interface: Interface, scale: int | None, program: Program) -> None:
        """In a thread that the interpreter joins at exit."""
        writer = _Writer(self._first_key, lambda: self._write(interface, scale, program))
        with contextlib.suppress(RuntimeError):  # there are no more threads, or the interpreter is exiting
            writer.start()

    def wait(self) -> str:
        """Until all is written. The result says why a program was not, if any was not."""
        wait_for_writes(self._first_key)
        return self._problem

    def _write(self, interface: Interface, scale: int | None, program: Program) -> None:
        try:
            if _calls_users_function(program):
                raise NotPlainData("the program calls a user's function")
            if not self._is_unchanged() or software_digest() != _SOFTWARE:
                raise OSError("the model's files or Sardonyx's own changed while it was compiled")
            header = self._locations, interface, str(self._path)
            entry.add(self._place(self._key), header, [(scale, program)], self._limit)
            if self._locations:
                entry.add(self._place(self._first_key), (self._locations, None, None), [], self._limit)
        except (OSError, MemoryError, NotPlainData, entry.Damaged) as error:
            self._problem = "another process is writing the entry" if isinstance(error, BlockingIOError) else str(error)
            self._report(f"not stored: {self._problem}")


def _calls_users_function(program: Program) -> bool:
    calls = [step for step in program.steps if isinstance(step, HostCall)]
    nested = (x.programs for call in calls for x in call.attributes.values() if isinstance(x, Variants))
    own = all(call.function.startswith("sardonyx.") for call in calls)
    return not own or any(map(_calls_users_function, itertools.chain.from_iterable(nested)))


class _Writer(threading.Thread):
    """Those of one key take turns."""

    def __init__(self, key: str, write: Callable[[], None]) -> None:
        super().__init__(target=write, name="sardonyx-cache", daemon=False)
        self.key, self._earlier = key, _writers(key)

    @override
    def run(self) -> None:
        while self._earlier:
            self._earlier.pop().join()
        super().run()


def _writers(key: str | None) -> list[_Writer]:
    return [x for x in threading.enumerate() if isinstance(x, _Writer) and x.is_alive() and key in (None, x.key)]


def wait_for_writes(key: str | None = None) -> None:
    for writer in _writers(key):
        writer.join()


def describe(path: Path) -> tuple[str, int] | None:
    """The model that an entry was last written for and its number of programs, if it holds any that can be read."""
    try:
        opened = entry.Entry(path)
    except (OSError, entry.Damaged):
        return None
    return (opened.header[2], len(opened.labels)) if opened.labels else None
