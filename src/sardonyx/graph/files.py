"""Read a model's files once, into an image that no later change to them can reach."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from ..containment import contained_path
from ..errors import Error, Fail, InvalidArgument, InvalidProtobuf, NoSuchFile
from ..image import OWN_FILE, Extent, ModelImage
from ..runtime.system.mapping import Span, copied
from .limits import MAX_OPSET
from .tensors import read_tensor, stored_bytes
from .wire import TENSOR_FIELDS, point_at, without_weights

type Source = str | os.PathLike[str] | bytes

_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ELOOP


def as_source(model: Source | onnx.ModelProto) -> Source:
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def read_image(source: Source) -> ModelImage:
    path = None if isinstance(source, bytes) else Path(source)
    proto, contents = parse(source)
    parts: dict[Extent, np.ndarray | Span] = {}
    numbers: dict[Extent, int] = {}
    for tensor in _external_tensors(proto):
        extent, parts[extent] = _locate(tensor, path, contents)
        point_at(tensor, location=numbers.setdefault(extent, len(numbers)))
    with _reading("the model's external data"):
        skeleton, *blocks = copied([np.frombuffer(proto.SerializeToString(), np.uint8), *parts.values()], path)
    return ModelImage(skeleton, tuple(blocks), tuple(parts))


def external_locations(path: Path) -> list[str]:
    """Returns nothing if the model cannot be read, which is left for the loader to explain."""
    try:
        return sorted({_location(tensor) for tensor in _external_tensors(parse(path)[0])} - {OWN_FILE})
    except Error:
        return []


def read_lone_tensor(tensor: TensorProto, path: Path) -> np.ndarray:
    """Read a tensor that has a file of its own, at `path`."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return read_tensor(tensor)
    _, part = _locate(tensor, path, np.empty(0, np.uint8))
    point_at(tensor, location=0)
    with _reading("the tensor's external data"):
        return read_tensor(tensor, copied([part]))


def parse(source: Source) -> tuple[onnx.ModelProto, np.ndarray]:
    """Returns the model without its large tensors, and the bytes in which those lie."""
    subject = "the given bytes" if isinstance(source, bytes) else repr(os.fsdecode(source))
    try:
        contents = _contents(source)
        proto = onnx.ModelProto.FromString(without_weights(contents.data))
    except IsADirectoryError as error:
        raise InvalidProtobuf(f"cannot load a model from {subject}: it is a folder") from error
    except OSError as error:
        kind = NoSuchFile if error.errno in _ABSENT else Fail
        raise kind(f"cannot load a model from {subject}: {error.strerror}") from error
    except DecodeError as error:
        raise InvalidProtobuf(f"cannot load a model from {subject}: {_diagnosis(contents)}") from error
    if not proto.HasField("graph"):
        raise InvalidArgument(f"cannot load a model from {subject}: it holds no graph")
    if not proto.opset_import:
        raise Fail(f"cannot load a model from {subject}: it names no opset, so it may be cut short")
    for entry in (*proto.opset_import, *(entry for function in proto.functions for entry in function.opset_import)):
        if not 0 <= entry.version <= MAX_OPSET or isinstance(entry.domain, bytes):
            raise Fail(f"cannot load a model from {subject}: there is no opset {entry.version} of {entry.domain!r}")
    return proto, contents


def _contents(source: Source) -> np.ndarray:
    """NumPy's memory lies on huge pages, which fill several times faster, but it cannot read a pipe."""
    if isinstance(source, bytes):
        return np.frombuffer(source, np.uint8)
    with Path(source).open("rb") as file:
        return np.fromfile(file, np.uint8) if file.seekable() else np.frombuffer(file.read(), np.uint8)


def _diagnosis(contents: np.ndarray) -> str:
    if contents[:64].tobytes().startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    return "it is not an ONNX file, or it is damaged or cut short"


def _external_tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field in TENSOR_FIELDS[message.DESCRIPTOR].values():
        if field.has_presence and not message.HasField(field.name):
            continue
        for part in [getattr(message, field.name)] if field.has_presence else getattr(message, field.name):
            yield from _external_tensors(part)


def _location(tensor: TensorProto) -> str:
    return os.fsdecode({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


@contextlib.contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _ABSENT:
            raise NoSuchFile(f"{subject} does not exist, or is not a regular file") from error
        raise Fail(f"{subject} cannot be read: {error.strerror}") from error


def _locate(tensor: TensorProto, model: Path | None, own: np.ndarray) -> tuple[Extent, np.ndarray | Span]:
    """Find the tensor's bytes, in another file or among the model's `own`."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    for key, value in entries.items():
        if key in ("offset", "length") and not (value.isascii() and value.isdigit() and len(value) < 100):
            raise Fail(f"the external data of the tensor {tensor.name!r} cannot have the {key} {value!r}")
    location, size, path, available = _location(tensor), stored_bytes(tensor), None, len(own)
    subject = f"the external data {location!r} of the tensor {tensor.name!r}"
    if location != OWN_FILE:
        if model is None:
            raise Fail(f"{subject} cannot be found: give the model as a path")
        if (path := contained_path(model.parent, location)) is None:
            raise Fail(f"{subject} lies outside the model's folder")
        with _reading(subject):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.ENOENT, "not a regular file")
            path.open("rb").close()
        available = status.st_size
    offset = int(entries.get("offset", 0))
    if int(entries.get("length", size)) != size or offset + size > available:
        raise Fail(
            f"{subject} needs {size} bytes at offset {offset}, which disagrees with its length or its file's size"
        )
    return Extent(location, offset, size), Span(path, offset, size) if path else own[offset : offset + size]
