"""A thin float32 interface over a session, whose one error class tells its kinds apart by a code."""

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike

from ..errors import EPFail, Error
from ..session.environment import CUDA_PROVIDER
from ..session.options import ExecutionMode, SessionOptions
from .session import InferenceSession, NodeArg


class EngineErrorCode(Enum):
    SESSION_CREATION_FAILED = auto()
    MODEL_LOAD_FAILED = auto()
    SESSION_NOT_INITIALIZED = auto()
    INVALID_INPUT_SHAPE = auto()
    INFERENCE_FAILED = auto()
    INVALID_OUTPUT_TYPE = auto()
    OUTPUT_NOT_FOUND = auto()


class EngineError(Exception):
    def __init__(self, code: EngineErrorCode, reason: str) -> None:
        super().__init__(code, reason)
        self.code, self.reason = code, reason

    @override
    def __str__(self) -> str:
        return f"{self.code.name}: {self.reason}"


@dataclass
class EngineConfig:
    model_path: str | os.PathLike[str]
    intra_op_num_threads: int = 4
    inter_op_num_threads: int = 4
    enable_cuda: bool = False
    enable_memory_pattern: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL


class TensorShape(tuple[int, ...]):
    """A free dimension is -1."""

    @property
    def total_elements(self) -> int:
        """The count is -1 if it depends on a free dimension."""
        return -1 if min(self, default=0) < 0 and 0 not in self else math.prod(self)


class TensorData(NamedTuple):
    """Flat data in row-major order, and its shape."""

    data: ArrayLike
    shape: Sequence[int]


class InferenceResult(NamedTuple):
    outputs: list[np.ndarray]  # float32, in the model's order
    inference_time_ms: float


class Engine:
    """An engine that is given a configuration or a model's path is initialised at once."""

    def __init__(self, config: EngineConfig | str | os.PathLike[str] | None = None) -> None:
        self._session: InferenceSession | None = None
        if config is not None:
            self.initialize(config)

    def initialize(self, config: EngineConfig | str | os.PathLike[str]) -> None:
        """Replace the model. If that fails, the engine has none."""
        self._session = None
        config = config if isinstance(config, EngineConfig) else EngineConfig(config)
        try:
            options = SessionOptions(
                intra_op_num_threads=config.intra_op_num_threads,
                inter_op_num_threads=config.inter_op_num_threads,
                enable_mem_pattern=config.enable_memory_pattern,
                execution_mode=config.execution_mode,
            )
            providers = [CUDA_PROVIDER] if config.enable_cuda else None
            self._session = InferenceSession(config.model_path, options, providers)
        except (Error, TypeError) as error:
            in_model = not isinstance(error, EPFail | TypeError)
            code = EngineErrorCode.MODEL_LOAD_FAILED if in_model else EngineErrorCode.SESSION_CREATION_FAILED
            raise EngineError(code, getattr(error, "reason", str(error))) from error

    @property
    def is_initialized(self) -> bool:
        return self._session is not None

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self._session.get_inputs()] if self._session else []

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self._session.get_outputs()] if self._session else []

    def input_shape(self, name: str) -> TensorShape:
        return _shape(self._initialized().get_inputs(), name, "input")

    def output_shape(self, name: str) -> TensorShape:
        return _shape(self._initialized().get_outputs(), name, "output")

    def run_inference(
        self, data: ArrayLike, shape: Sequence[int] | None = None, input_name: str | None = None
    ) -> InferenceResult:
        """`data` is an array, or flat with a `shape`. It goes to `input_name`, or else to the model's first input."""
        name = next(iter(self.input_names), "") if input_name is None else input_name
        return self.run_inference_multi_input({name: data if shape is None else TensorData(data, shape)})

    def run_inference_multi_input(self, inputs: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> InferenceResult:
        """Each input is an array or a `TensorData`."""
        session = self._initialized()
        feed = {name: _array(name, tensor) for name, tensor in dict(inputs).items()}
        start = time.perf_counter()
        try:
            outputs = session.run(None, feed)
        except (Error, ValueError) as error:
            raise EngineError(EngineErrorCode.INFERENCE_FAILED, getattr(error, "reason", str(error))) from error
        milliseconds = (time.perf_counter() - start) * 1e3
        for position, output in enumerate(outputs):
            if not isinstance(output, np.ndarray) or output.dtype != np.float32:
                name, kind = session.get_outputs()[position].name, getattr(output, "dtype", type(output).__name__)
                raise EngineError(EngineErrorCode.INVALID_OUTPUT_TYPE, f"the output {name!r} is {kind}, not float32")
        return InferenceResult(outputs, milliseconds)

    def _initialized(self) -> InferenceSession:
        if (session := self._session) is None:
            raise EngineError(EngineErrorCode.SESSION_NOT_INITIALIZED, "the engine has no model: call initialize")
        return session


def _shape(ports: Sequence[NodeArg], name: str, side: str) -> TensorShape:
    for port in ports:
        if port.name == name:
            return TensorShape(size if isinstance(size, int) else -1 for size in port.shape)
    raise EngineError(EngineErrorCode.OUTPUT_NOT_FOUND, f"the model has no {side} {name!r}")


def _array(name: str, tensor: Any) -> np.ndarray:
    data, shape = tensor if isinstance(tensor, TensorData) else (tensor, None)
    try:
        array = np.asarray(data, np.float32)
        if shape is not None and (min(shape, default=0) < 0 or math.prod(shape) != array.size):
            raise ValueError(f"{array.size} elements do not fill the shape {list(shape)}")
        return array if shape is None else array.reshape(shape)
    except (TypeError, ValueError) as error:
        raise EngineError(EngineErrorCode.INVALID_INPUT_SHAPE, f"the input {name!r}: {error}") from error
