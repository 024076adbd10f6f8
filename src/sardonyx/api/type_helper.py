"""The part of ONNX Runtime's `transformers.io_binding_helper` that optimum needs to run a model."""

import functools
import importlib
from typing import Any

import numpy as np

from ..session.values import dtype_for
from .session import InferenceSession, NodeArg


def _ports(session: InferenceSession) -> list[NodeArg]:
    return [*session.get_inputs(), *session.get_outputs()]


def _type_of(ports: list[NodeArg], name: str) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise ValueError(f"{name!r} is not among {[port.name for port in ports]}")


class TypeHelper:
    """Converts between a port's type, such as `tensor(float)`, and ONNX's, NumPy's and PyTorch's."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    @functools.cache
    def ort_type_to_onnx_type(ort_type: str) -> int:
        import onnx

        return onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper())

    @staticmethod
    @functools.cache
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return dtype_for(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    @functools.cache
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch_type = getattr(importlib.import_module("torch"), np.dtype(numpy_type).name, None)
        if torch_type is None:
            raise ValueError(f"PyTorch has no type for {numpy_type}")
        return torch_type

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {port.name: TypeHelper.ort_type_to_onnx_type(port.type) for port in _ports(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {port.name: TypeHelper.ort_type_to_numpy_type(port.type) for port in _ports(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {port.name: TypeHelper.ort_type_to_torch_type(port.type) for port in _ports(ort_session)}
