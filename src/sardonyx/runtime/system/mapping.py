"""Bytes that are on disk until they are touched, in files that nobody else changes.

A model's own files are never mapped. Overwriting one would change a session's weights, and cutting it short would end
the process with SIGBUS.
"""

import collections
import contextlib
import contextvars
import ctypes
import errno
import io
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from .pages import CACHE_LINE, HUGE_PAGE
from .resources import require_memory

_WORTH_SPILLING = 4 << 20  # bytes of a model
_WORTH_STOWING = 256 << 10  # bytes of an array

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long


class _Mapping:
    """Before Python 3.13, an `mmap.mmap` always keeps a descriptor open."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.span = ctypes.c_void_p(address), ctypes.c_size_t(size)
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, *self.span).atexit = False
        _libc.madvise(*self.span, mmap.MADV_HUGEPAGE)


def mapped(file: IO[bytes]) -> np.ndarray:
    """Returns the file's bytes, which outlast its descriptor and its name."""
    size = os.fstat(file.fileno()).st_size
    return np.asarray(_Mapping(file.fileno(), size)) if size else np.empty(0, np.uint8)


def mapping_of(array: Any) -> _Mapping | None:
    while array is not None and not isinstance(array, _Mapping):
        array = getattr(array, "base", None)
    return array


def evict(*arrays: np.ndarray) -> None:
    """Give back the pages of each file that one of the arrays lies in. They return when they are next read."""
    for mapping in set(map(mapping_of, arrays)):
        if mapping:
            _libc.madvise(*mapping.span, mmap.MADV_DONTNEED)


class Span(NamedTuple):
    """Bytes of a file that others may change."""

    path: Path
    offset: int
    nbytes: int


def copied(parts: Sequence[np.ndarray | Span], beside: Path | None = None) -> list[np.ndarray]:
    """Returns private copies of these bytes. They are on disk if they are large and there is room."""
    on_disk = _spilled(parts, beside) if beside and sum(part.nbytes for part in parts) >= _WORTH_SPILLING else []
    return on_disk or [_read(x) if isinstance(x, Span) else x.copy() for x in parts]


class Stowage:
    """Where the weights go that are computed from a model's `original` ones, such as folded or widened ones.

    Every layer has its weights before the first is packed, so they would otherwise all be in memory at once.
    """

    def __init__(self, beside: Path, original: np.ndarray) -> None:
        self._beside, self._original = beside, original
        self._recent: collections.deque[np.ndarray] = collections.deque(maxlen=8)

    def add(self, array: np.ndarray) -> np.ndarray:
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        dense = array.transpose(order)
        if not dense.flags.c_contiguous or not (copies := _spilled([dense.reshape(-1).view(np.uint8)], self._beside)):
            return array
        evict(self._original, *self._recent)
        self._recent += copies
        return copies[0].view(array.dtype).reshape(dense.shape).transpose(np.argsort(order).tolist())


_stowage: contextvars.ContextVar[Stowage | None] = contextvars.ContextVar("stowage", default=None)


@contextlib.contextmanager
def stowing(stowage: Stowage | None) -> Iterator[None]:
    token = _stowage.set(stowage)
    try:
        yield
    finally:
        _stowage.reset(token)


def stowed(array: np.ndarray) -> np.ndarray:
    """Returns the array, or an equal one that can be evicted."""
    stays = array.nbytes < _WORTH_STOWING or array.dtype.hasobject or mapping_of(array)
    return array if stays or not (stowage := _stowage.get()) else stowage.add(array)


def _spilled(parts: Sequence[np.ndarray | Span], beside: Path) -> list[np.ndarray]:
    """Returns copies of these bytes, in a file that has no name and ends with them.

    It lies on the file system of the model that it is `beside`, whose owner trusts that with the weights, or else in
    the temporary folder. There are none if no disk has room, or if the model is in memory.
    """
    *starts, end = itertools.accumulate((part.nbytes + -part.nbytes % CACHE_LINE for part in parts), initial=0)
    if (real := beside.resolve()).exists():
        for find_folder in lambda: real.parent, tempfile.gettempdir:
            flags = os.O_TMPFILE | os.O_EXCL | os.O_RDWR
            with contextlib.suppress(OSError), os.fdopen(os.open(find_folder(), flags, 0o600), "wb") as file:
                for start, part in zip(starts, parts, strict=True):
                    file.seek(start)
                    _send(part, file) if isinstance(part, Span) else file.write(part.data)
                file.truncate(end)
                whole = mapped(file)
                return [whole[start : start + part.nbytes] for start, part in zip(starts, parts, strict=True)]
    return []


@contextlib.contextmanager
def _opened(span: Span) -> Iterator[io.BufferedReader]:
    with span.path.open("rb") as file:
        yield file
        if os.fstat(file.fileno()).st_size < span.offset + span.nbytes:
            raise OSError(errno.EIO, "it was cut short meanwhile", str(span.path))


def _read(span: Span) -> np.ndarray:
    """Read into small pages, since a virtual machine may have to get huge ones back from its host, which is slow."""
    with _opened(span) as file:
        require_memory(size := span.nbytes)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) if size >= HUGE_PAGE else bytearray(size)
        file.seek(span.offset)
        file.readinto(memory)
        return np.frombuffer(memory, np.uint8)


def _send(span: Span, target: IO[bytes]) -> None:
    """Copy piece by piece, since a table may be larger than memory. A sparse file's holes stay holes."""
    with _opened(span) as file:
        for start in range(span.offset, end := span.offset + span.nbytes, HUGE_PAGE):
            size, hole = min(HUGE_PAGE, end - start), 0
            with contextlib.suppress(OSError):  # No data follows.
                hole = os.lseek(file.fileno(), start, os.SEEK_DATA) - start
            target.seek(size, os.SEEK_CUR) if hole >= size else target.write(os.pread(file.fileno(), size, start))
