"""One entry: a folder with an index, which is replaced atomically, and files of arrays, which never change.

Checksums cover everything, so nothing needs to be synced and no reader takes a lock.
"""

import contextlib
import os
import pickle
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..image import Extent, ModelImage
from ..runtime.system.mapping import evict, mapped
from ..runtime.system.pages import CACHE_LINE, HUGE_PAGE
from . import folder, lifetime
from .encoding import checksum, checksum_in_passing, decode, encode

IMAGE = "image"
MAX_RECORDS = 17  # That is sixteen programs and the image, which is added again with each.
_CHECKSUM_BYTES = 32

type Place = tuple[str, int, int]  # It is an entry's file, an offset and a size, or an `Extent` of the model's files.
type Record = tuple[Any, bytes, dict[str, Place]]  # It is a label, an encoded value, and its arrays by checksum.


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
        self._files = {}
        for name in _files_of(self._records):
            with _opened(path / name) as file:
                self._files[name] = mapped(file)
        self._checked: dict[str, np.ndarray] = {}

    def borrow(self, read: Callable[[list[Extent]], list[np.ndarray]]) -> None:
        """Fetch the arrays that are stored only in the model's files, while those are as the key describes them."""
        wanted = {name: x for _, _, places in self._records for name, x in places.items() if isinstance(x, Extent)}
        for name, array in zip(wanted, read(list(wanted.values())), strict=True):
            if checksum_in_passing(array) != name:
                raise OSError("the model's files changed while they were read")
            self._checked[name] = array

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
    return {place[0] for _, _, places in records for place in places.values() if not isinstance(place, Extent)}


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
    """The checksum covers the key too, so an index in the wrong folder counts as damaged."""
    return checksum(path.name.encode() + data).encode()


class Addition:
    """Labelled values, ready to be written. Their arrays that are blocks of `image` stay in the model's files.

    The image itself is among the values if `with_image`, under the label `IMAGE`.
    """

    def __init__(
        self, values: Iterable[tuple[Any, Any]], image: ModelImage | None = None, with_image: bool = False
    ) -> None:
        self.values = [(label, *encode(value)) for label, value in values]
        self.borrowed: dict[str, Place] = {}
        if image:
            used = {name: len(array) for _, _, arrays in self.values for name, array in arrays.items()}
            sizes = set(used.values())
            for block, extent in zip(image.blocks, image.extents, strict=True):
                if len(block) in sizes and (name := checksum_in_passing(block)) in used:
                    self.borrowed[name] = extent
        if with_image:
            self.values.append((IMAGE, *encode(image)))

    def array_bytes(self) -> int:
        own = {name: len(x) for _, _, arrays in self.values for name, x in arrays.items() if name not in self.borrowed}
        return sum(own.values())


def add(path: Path, header: Any, addition: Addition, limit: int, owner: lifetime.Owner = ()) -> None:
    """Make or extend the entry. Arrays that it already has are not written again."""
    folder.make_private(path.parent)
    folder.make_private(path)
    with folder.locked(path):
        records: list[Record] = []
        with contextlib.suppress(FileNotFoundError):
            records = _read_index(path)[1]
        present = {file.name for file in path.iterdir()}
        written = records = [record for record in records if _files_of([record]) <= present]
        try:
            lifetime.claim(path, owner)
            _keep_only(path, records)
            for label, data, arrays in addition.values:
                known = {name: place for _, _, places in records for name, place in places.items()} | addition.borrowed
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
            written, present = records, {"index"}
        finally:
            _keep_only(path, written)
            if "index" not in present:
                shutil.rmtree(path)


def _keep_only(path: Path, records: Iterable[Record]) -> None:
    """Remove what dropped records and failed or killed writers have left."""
    kept = {"index", lifetime.OWNER, *_files_of(records)}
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
                evict(part)
        file.write(page[:filled].data)
    return places
