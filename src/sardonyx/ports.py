"""A model's inputs, outputs and metadata. They are kept apart from the graph, so that a cache hit can report them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Port:
    """`type` is spelled as in ONNX's schemas, and `dtype` is that of its tensors. A free size is a name or None."""

    name: str
    type: str = ""
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    denotations: tuple[str, ...] = ()

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("tensor(")


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    """The ports have the session's free dimension overrides applied."""

    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: ModelMetadata
