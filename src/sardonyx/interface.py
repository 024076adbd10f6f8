"""What a session says of its model, which needs no graph."""

from dataclasses import dataclass

from .ports import Port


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
