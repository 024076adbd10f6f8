"""Digests of all that a compiled program depends on. They are cryptographic: one model must not pass for another."""

import hashlib
import importlib.util
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

import llvmlite.binding as llvm
from blake3 import blake3

from ..containment import contained_path
from ..image import OWN_FILE

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = "llvmlite", "ml_dtypes", "numpy", "onnx", "onnx_ir"


def digest(*parts: object) -> str:
    """Hash values whose `repr` says everything about them."""
    return blake3(ascii(parts).encode()).hexdigest()


def software_digest() -> str:
    """Hash our source files and the libraries' versions, which are found without importing them."""
    sources = [
        (str(path.relative_to(_PACKAGE)), blake3(path.read_bytes()).digest()) for path in sorted(_PACKAGE.rglob("*.py"))
    ]
    if not sources:
        raise OSError("Sardonyx is installed without its source files")
    versions = []
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            installed = (path.name for path in Path(spec.origin).parent.parent.glob(f"{name}*-info"))
            versions += sorted(x for x in installed if re.match(rf"{name}(_weekly)?[-.]", x))
    return digest(sources, versions, llvm.llvm_version_info, sys.version)


def file_at(model: Path, location: str) -> Path:
    path = model if location == OWN_FILE else contained_path(model.parent, location)
    if path is None:
        raise OSError(f"the external data {location!r} lies outside the model's folder")
    if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe would take the model from the loader.
        raise OSError(f"{str(path)!r} is not a regular file")
    return path


def file_digests(model: Path, locations: Iterable[str]) -> dict[str, str]:
    digests = {}
    for location in locations:
        with file_at(model, location).open("rb", buffering=0) as file:
            digests[location] = hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
    return digests
