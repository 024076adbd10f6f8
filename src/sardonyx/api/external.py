"""Name the files that a model keeps its external data in."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

_LEAVES = "onnx.ValueInfoProto", "onnx.TypeProto"  # they hold no tensor


def external_locations(path: Path) -> list[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        if contents.find(b"location") < 0:  # spares most large models a second parse
            return []
    try:
        return sorted(set(_locations(onnx.ModelProto.FromString(path.read_bytes()))))
    except DecodeError as error:
        raise ValueError("the model cannot be parsed") from error


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (os.fsdecode(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.full_name not in _LEAVES:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)
