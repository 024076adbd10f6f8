"""Sardonyx: an ONNX inference runtime that compiles each model to machine code."""

# On Python 3.15, `sardonyx --help` and whatever else runs no model do without NumPy and LLVM.
__lazy_modules__ = [
    "sardonyx.alias",
    "sardonyx.api.binding",
    "sardonyx.api.engine",
    "sardonyx.api.session",
    "sardonyx.ports",
    "sardonyx.runtime.randomness",
    "sardonyx.session.environment",
    "sardonyx.session.options",
    "sardonyx.session.values",
]

import importlib
from typing import TYPE_CHECKING, Any

from . import lazy_sympy  # noqa: F401
from .alias import alias_onnxruntime
from .api.binding import IOBinding
from .api.engine import Engine, EngineConfig, EngineError, EngineErrorCode, InferenceResult, TensorData, TensorShape
from .api.session import InferenceSession, NodeArg
from .errors import EPFail, Error, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, RuntimeException
from .errors import Unsupported as NotImplemented  # noqa: A004
from .ports import ModelMetadata
from .runtime.randomness import set_seed
from .session.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from .session.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .session.values import OrtValue

if TYPE_CHECKING:
    from . import custom, rewrites
    from .session.models import evaluate, optimize

__version__ = "0.1.0"

__all__ = [
    "EPFail",
    "Engine",
    "EngineConfig",
    "EngineError",
    "EngineErrorCode",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceResult",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "TensorData",
    "TensorShape",
    "alias_onnxruntime",
    "custom",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "evaluate",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "optimize",
    "preload_dlls",
    "rewrites",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def __getattr__(name: str) -> Any:
    """These names are imported on first use: they need onnx and the compiler, which a cache hit does without."""
    if name in ("custom", "rewrites"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("evaluate", "optimize"):
        return getattr(importlib.import_module(f"{__name__}.session.models"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
