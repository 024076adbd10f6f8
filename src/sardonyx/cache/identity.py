"""Digests of all that a compiled program depends on. They are cryptographic: one model must not pass for another."""

import importlib.util
import os
import stat
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path

import llvmlite.binding as llvm
from blake3 import blake3

from ..containment import contained_path

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = "llvmlite", "ml_dtypes", "numpy", "onnx", "onnx_ir"
_CHUNK = 1 << 18  # stays in the processor's cache between reading and hashing


def digest(*parts: object) -> str:
    """Of values whose `repr` says everything about them."""
    return blake3(ascii(parts).encode()).hexdigest()


def software_digest() -> str:
    """Of our source files and the libraries' versions, which are found without importing them."""
    sources = [
        (str(path.relative_to(_PACKAGE)), blake3(path.read_bytes()).digest()) for path in sorted(_PACKAGE.rglob("*.py"))
    ]
    if not sources:
        raise OSError("Sardonyx is installed without its source files")
    versions = []
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            versions += sorted(path.name for path in Path(spec.origin).parent.parent.glob(f"{name}*-info"))
    return digest(sources, versions, llvm.llvm_version_info, sys.version)


class HeldFile:
    """A regular file that stays readable after it is deleted, or replaced by another of its name."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # reading a pipe would take the model from the loader
            raise OSError(f"{str(path)!r} is not a regular file")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def _chunks(self) -> Iterable[bytes]:
        size = os.fstat(self._descriptor).st_size
        return (os.pread(self._descriptor, _CHUNK, start) for start in range(0, size, _CHUNK))

    def digest(self) -> str:
        hasher = blake3()
        for chunk in self._chunks():
            hasher.update(chunk)
        return hasher.hexdigest()

    def contents(self, expected: str) -> bytes | None:
        """None unless they have the `expected` digest."""
        data = b"".join(self._chunks())
        return data if blake3(data).hexdigest() == expected else None


def external_digest(folder: Path, locations: Iterable[str]) -> str:
    parts = []
    for location in locations:
        if (path := contained_path(folder, location)) is None:
            raise OSError(f"the external data {location!r} lies outside the model's folder")
        parts.append((location, HeldFile(path).digest()))
    return digest(parts)
