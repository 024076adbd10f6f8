"""Plain data to bytes and back. Only the listed classes pass either way, and arrays travel apart, named by checksum."""

import importlib
import io
import pickle
from collections.abc import Callable
from typing import Any, override

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from ..image import Extent, ModelImage
from ..maps import TypedMap
from ..ports import Interface, ModelMetadata, Port
from ..runtime import program
from ..runtime.randomness import Stream
from ..runtime.system.mapping import evict

_PIECE = 16 << 20  # bytes

checksum = xxh3_128_hexdigest  # It finds damage at the speed of memory.


class NotPlainData(Exception):
    """A value holds something that exists only in this process, such as a user's function."""


def checksum_in_passing(data: np.ndarray) -> str:
    """Hash bytes that may not be needed soon, without keeping those of a mapped file in memory."""
    hasher = xxh3_128()
    for start in range(0, len(data), _PIECE):
        hasher.update(data[start : start + _PIECE].data)
        evict(data)
    return hasher.hexdigest()


def _dtype(name: str, extended: bool) -> np.dtype:
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if extended else name)


def _objects(items: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _scalar(data: bytes, dtype: np.dtype) -> Any:
    return np.ndarray((), dtype, data)[()]


_PROGRAM_PARTS = [x for x in vars(program).values() if isinstance(x, type) and x.__module__ == program.__name__]
_OTHERS: list[Any] = [Extent, Interface, ModelImage, ModelMetadata, Port, Stream, TypedMap, _dtype, _objects, _scalar]
_ALLOWED = {(x.__module__, x.__qualname__): x for x in (*_PROGRAM_PARTS, *_OTHERS)}


class _Encoder(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.arrays: dict[str, np.ndarray] = {}

    @override
    def persistent_id(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return None
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        self.arrays[name := checksum_in_passing(data)] = data
        return name, value.dtype, value.shape

    @override
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.dtype) and value.fields is None:
            extended = value.type.__module__ == "ml_dtypes"
            return _dtype, (value.name if extended else value.str, extended)
        if type(value) is np.ndarray:
            return _objects, (list(value.flat), value.shape)
        if isinstance(value, np.generic):
            return _scalar, (value.tobytes(), value.dtype)
        if any(value is allowed or type(value) is allowed for allowed in _ALLOWED.values()):
            return NotImplemented
        raise NotPlainData(f"the program holds a {type(value).__name__}, which exists only in this process")


class _Decoder(pickle.Unpickler):
    def __init__(self, data: bytes, fetch: Callable[[str], np.ndarray]) -> None:
        super().__init__(io.BytesIO(data))
        self._fetch = fetch

    @override
    def persistent_load(self, reference: Any) -> np.ndarray:
        name, dtype, shape = reference
        return self._fetch(name).view(dtype).reshape(shape)

    @override
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return _ALLOWED[module, name]


def encode(value: Any) -> tuple[bytes, dict[str, np.ndarray]]:
    """Returns the pickled value without its arrays, and their bytes by checksum."""
    file = io.BytesIO()
    encoder = _Encoder(file)
    encoder.dump(value)
    return file.getvalue(), encoder.arrays


def decode(data: bytes, fetch: Callable[[str], np.ndarray]) -> Any:
    return _Decoder(data, fetch).load()
