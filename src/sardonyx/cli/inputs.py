"""Inputs for a model: from the test folders beside it, or made up."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..errors import InvalidArgument, InvalidProtobuf
from ..graph.tensors import dtype_of, read_tensor
from ..plan.dtypes import STRING, is_float

Feed = dict[str, np.ndarray]


def stored_inputs(model: Path, ports: Sequence[Any]) -> list[Feed]:
    """One feed for each folder beside the model that has `input_0.pb`, `input_1.pb` and so on."""
    names, feeds = [port.name for port in ports], []
    for first in sorted(model.parent.glob("*/input_0.pb")):
        feed = {}
        for position, name in enumerate(names):
            file = first.with_name(f"input_{position}.pb")
            if not file.exists():
                raise InvalidArgument(f"the model has {len(names)} inputs, but there is no {str(file)!r}")
            try:
                tensor = onnx.load_tensor(file)
            except DecodeError as error:
                raise InvalidProtobuf(f"{str(file)!r} is not an ONNX tensor") from error
            feed[tensor.name if tensor.name in names else name] = read_tensor(tensor, file.parent)
        feeds.append(feed)
    if names and not feeds:
        raise InvalidArgument(f"no folder beside {str(model)!r} has an input_0.pb: pass -I to generate inputs")
    return feeds or [{}]


def generated_inputs(ports: Sequence[Any], seed: int | None) -> Feed:
    """Free sizes are 1. Floats are random, and the rest zeros, which are valid as indices."""
    rng, feed = np.random.default_rng(seed), {}
    for port in ports:
        if not port.type.startswith("tensor("):
            raise InvalidArgument(f"cannot generate the input {port.name!r}, which is a {port.type}")
        dtype = dtype_of(onnx.TensorProto.DataType.Value(port.type[len("tensor(") : -1].upper()))
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        filler = rng.random(shape) if is_float(dtype) else "" if dtype == STRING else 0
        feed[port.name] = np.full(shape, filler, dtype)
    return feed
