"""One entry: a folder with an index, which is replaced atomically, and files of arrays, which never change.

Checksums cover everything, so nothing needs to be synced and no reader takes a lock.
"""

import contextlib
import fcntl
import mmap
import os
import pickle
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..runtime.pages import CACHE_LINE, HUGE_PAGE, on_huge_pages
from . import folder
from .encoding import checksum, decode, encode

MAX_RECORDS = 16
_CHECKSUM_BYTES = 32

type Place = tuple[str, int, int]  # a file, an offset and a size
type Record = tuple[Any, bytes, dict[str, Place]]  # a label, an encoded value, and its arrays by checksum


class Damaged(Exception):
    """The entry is not what was written."""


class Entry:
    """What was on disk when it was opened: a `header`, and values under `labels`, newest first.

    Opening raises `OSError` or `Damaged`. Removing the entry afterwards does not affect this object.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header, self._records = _read_index(path)
        self.labels = [label for label, _, _ in self._records]
        self._files = {name: _mapped(path / name) for name in _files_of(self._records)}
        self._checked: dict[str, np.ndarray] = {}

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(self.path)

    def value(self, position: int) -> Any:
        _, data, places = self._records[position]
        for name, (file, offset, size) in places.items():
            if name not in self._checked:
                array = self._files[file][offset : offset + size]
                if checksum(array) != name:
                    raise _discard(self.path)
                self._checked[name] = array
        return _decoded(self.path, data, self._checked)


def _discard(path: Path) -> Damaged:
    shutil.rmtree(path, ignore_errors=True)
    return Damaged(f"the entry {path.name} was damaged")


def _decoded(path: Path, data: bytes, arrays: Mapping[str, np.ndarray]) -> Any:
    try:
        return decode(data, arrays.__getitem__)
    except pickle.UnpicklingError as error:
        raise _discard(path) from error


def _files_of(records: Iterable[Record]) -> set[str]:
    return {file for _, _, places in records for file, _, _ in places.values()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        folder.require_private(os.fstat(file.fileno()), path)
        yield file


def _read_index(path: Path) -> tuple[Any, list[Record]]:
    with _opened(path / "index") as file:
        expected, data = file.read(_CHECKSUM_BYTES), file.read()
    if _seal(path, data) != expected:
        raise _discard(path)
    header, records = _decoded(path, data, {})
    return header, records


def _seal(path: Path, data: bytes) -> bytes:
    """It covers the key too: an index in the wrong folder is a damaged one."""
    return checksum(path.name.encode() + data).encode()


def _mapped(path: Path) -> np.ndarray:
    with _opened(path) as file:
        if not os.fstat(file.fileno()).st_size:
            return np.empty(0, np.uint8)
        return on_huge_pages(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def add(path: Path, header: Any, values: Iterable[tuple[Any, Any]], limit: int) -> None:
    """Make or extend the entry with labelled values. Arrays that it already has are not written again."""
    encoded = [(label, *encode(value)) for label, value in values]
    folder.make_private(path.parent)
    folder.make_private(path)
    with _locked(path):
        records: list[Record] = []
        with contextlib.suppress(FileNotFoundError):
            records = _read_index(path)[1]
        records = [record for record in records if all((path / file).exists() for file in _files_of([record]))]
        written = records
        try:
            _keep_only(path, records)
            for label, data, arrays in encoded:
                known = {name: place for _, _, places in records for name, place in places.items()}
                new = {name: array for name, array in arrays.items() if name not in known}
                index_bytes = len(data) + 256 * len(arrays) + len(encode(header)[0])
                folder.make_room(path, sum(array.nbytes + CACHE_LINE for array in new.values()) + index_bytes, limit)
                known |= _write_arrays(path, new)
                others = (record for record in records if record[:2] != (label, data))
                records = [(label, data, {name: known[name] for name in arrays}), *others][:MAX_RECORDS]
            index = encode((header, records))[0]
            with _created(path / "next") as file:
                file.write(_seal(path, index) + index)
            (path / "next").replace(path / "index")
            written = records
        finally:
            _keep_only(path, written)
            if not (path / "index").exists():
                path.rmdir()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Never waits: another writer is most likely storing the same program. The lock dies with its process."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do if the process has forked
        os.close(descriptor)


def _keep_only(path: Path, records: Iterable[Record]) -> None:
    """Remove what dropped records and failed or killed writers have left."""
    kept = {"index", *_files_of(records)}
    for file in path.iterdir():
        if file.name not in kept:
            file.unlink()


def _created(path: Path) -> IO[bytes]:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def _write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, Place]:
    """Each write is one aligned huge page, so that the kernel can cache the file, and map it, in huge pages."""
    name, places, written = f"{os.urandom(8).hex()}.arrays", {}, 0
    page, filled = np.zeros(HUGE_PAGE, np.uint8), 0
    with _created(path / name) as file:
        for key, rest in arrays.items():
            places[key] = name, written + filled, len(rest)
            while len(rest):
                part, rest = rest[: HUGE_PAGE - filled], rest[HUGE_PAGE - filled :]
                page[filled : filled + len(part)] = part
                filled += len(part) + -len(part) % CACHE_LINE
                if filled == HUGE_PAGE:
                    written, filled = written + file.write(page.data), 0
        file.write(page[:filled].data)
    return places
