"""Sardonyx: an ONNX inference runtime that compiles each model to machine code."""

from .api.options import GraphOptimizationLevel, SessionOptions
from .api.session import InferenceSession
from .errors import Error, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, RuntimeException
from .errors import Unsupported as NotImplemented  # noqa: A004

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Fail",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
    "SessionOptions",
]
