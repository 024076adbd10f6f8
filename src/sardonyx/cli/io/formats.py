"""Values in NumPy, protobuf and JSON files."""

# On Python 3.15, a cached model runs without them unless a file is a protobuf.
__lazy_modules__ = ["google.protobuf.message", "onnx", "sardonyx.graph.files", "sardonyx.graph.tensors"]

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ...errors import Error, InvalidArgument, InvalidProtobuf
from ...graph.files import read_lone_tensor
from ...graph.tensors import dtype_of
from ...symbolic.dtypes import BF16, BOOL, F32, I8, SMALL_FLOATS, SMALL_INTEGERS, STRING, integer_range, is_integer
from ..display import to_json

SUFFIXES = (".npy", ".npz", ".pb", ".json")
BUNDLES = (".npz", ".json")  # These hold any number of values, by name.

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_NUMPY_NAMES = ("bool", "double", "float16", "int8", "int32", "int64", "uint8")  # ONNX spells these alike.


def unknown_format(name: str) -> InvalidArgument:
    known = ", ".join(SUFFIXES)
    return InvalidArgument(f"cannot tell the format of {name!r}: it must end in {known} or an image's suffix")


def element_type(kind: str) -> np.dtype | None:
    """Returns the element type of the tensors in a type such as `seq(tensor(float))`."""
    name = kind.rpartition("tensor(")[2].rstrip(")")
    if name == "float" or name in _NUMPY_NAMES:  # The usual types need no import of onnx.
        return F32 if name == "float" else np.dtype(name)
    return dtype_of(onnx.TensorProto.DataType.Value(name.upper())) if name and name != "undefined" else None


def read_numpy(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".npy":
                return np.lib.format.read_array(file)
            with np.lib.npyio.NpzFile(file) as archive:
                return dict(archive)
        except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            if "allow_pickle" in str(error):
                raise InvalidArgument("it holds pickled objects, which could run code: save plain arrays") from error
            raise InvalidArgument(f"it is not a whole {path.suffix} file ({error})") from error


def read_json(text: str | bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise InvalidArgument(f"it has the key {max(keys, key=keys.count)!r} more than once")
        return result

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not valid JSON ({error})") from error


def read_protobuf(path: Path, kind: str) -> tuple[str, Any]:
    """Returns the stored name and value. Only the `kind` of port tells which message the file holds."""
    containers: dict[str, Any] = {
        "seq": (onnx.SequenceProto, numpy_helper.to_list),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
        "map": (onnx.MapProto, numpy_helper.to_dict),
    }
    tensor = onnx.TensorProto, lambda proto: read_lone_tensor(proto, path)
    message, convert = containers.get(kind.partition("(")[0], tensor)
    try:
        proto = message.FromString(path.read_bytes())
        return proto.name, convert(proto)
    except (DecodeError, Error, TypeError, ValueError, IndexError) as error:
        reason = error.reason if isinstance(error, Error) else error
        raise InvalidProtobuf(f"{str(path)!r} is not an ONNX {message.__name__} ({reason})") from error


def converted(value: Any, dtype: np.dtype) -> np.ndarray:
    """Convert an array or nested lists to `dtype`. Floats may be rounded, but no other value may change."""
    array = value if isinstance(value, np.ndarray) else np.array(value, object)
    if array.dtype.kind in "US":
        try:
            array = (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
        except UnicodeDecodeError as error:
            raise InvalidArgument("its strings are not UTF-8") from error
    if array.dtype == object:
        for item in array.flat:
            if isinstance(item, list):
                raise InvalidArgument("its rows differ in length")
            is_number = isinstance(item, int | float) or item in _NOT_FINITE
            if not (isinstance(item, str) if dtype == STRING else is_number):
                found = f"the string {item!r:.60}" if isinstance(item, str) else f"{to_json(item):.60}"
                raise InvalidArgument(f"{found} is not a {'string' if dtype == STRING else 'number'}")
    if array.dtype == dtype:
        return array
    if dtype == STRING or array.dtype.type is np.void or array.dtype.kind in ("mM" if dtype.kind == "c" else "mMc"):
        raise InvalidArgument(f"it holds {array.dtype}, but the model takes {'strings' if dtype == STRING else dtype}")
    try:
        wide = array.astype(np.complex128 if dtype.kind == "c" else np.float64)
    except OverflowError as error:
        raise InvalidArgument(f"a number is too large for {dtype}") from error
    with np.errstate(all="ignore"):
        if is_integer(dtype) or dtype in (BOOL, *SMALL_INTEGERS):
            low, high = (0, 1) if dtype == BOOL else integer_range(dtype)
            lost = ~np.isfinite(wide) | (wide != wide.round())
            if not lost.any():
                exact = array.astype(object)  # float64 cannot tell 2**63 from its neighbour.
                lost = np.asarray((exact < low) | (exact > high))
            source = array
        else:
            lost, source = np.isfinite(wide) & ~np.isfinite(wide.astype(dtype)), wide
    if lost.any():
        raise InvalidArgument(f"{array[lost].flat[0]} does not fit the model's type, {dtype}")
    return source.astype(dtype)


def write(path: Path, values: Mapping[str, Any]) -> None:
    """Write in the format that the path's suffix names. Only `BUNDLES` take more than one value."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        path.write_text(to_json(values) + "\n")
    elif suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # `savez` takes names as keywords, which clash with its own.
            for name, value in values.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _for_numpy(tensor_only(name, value)))
    else:
        [(name, value)] = values.items()
        if suffix == ".pb":
            path.write_bytes(numpy_helper.from_array(tensor_only(name, value), name).SerializeToString())
        else:
            with path.open("wb") as file:
                np.lib.format.write_array(file, _for_numpy(tensor_only(name, value)))


def tensor_only(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise InvalidArgument(f"the output {name!r} is not a tensor, so only a .json file can hold it")
    return value


def _for_numpy(array: np.ndarray) -> np.ndarray:
    """Convert to a type that `np.load` reads back without other packages."""
    if array.dtype in (BF16, *SMALL_FLOATS):
        return array.astype(F32)
    if array.dtype in SMALL_INTEGERS:
        return array.astype(I8)
    return array.astype(str) if array.dtype == STRING else array
