"""The ONNX test layout: beside a model, folders of `input_N.pb` and `output_N.pb` files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...api.session import NodeArg
from ...errors import InvalidArgument
from .formats import read_protobuf


def numbered_files(folder: Path, side: str) -> list[Path]:
    """`side` is "input" or "output"."""
    files = [file for file in folder.iterdir() if re.fullmatch(rf"{side}_\d+\.pb", file.name)]
    return sorted(files, key=lambda file: int(file.stem.removeprefix(f"{side}_")))


def data_sets(model: Path) -> list[Path]:
    """Archives made on macOS come with hidden twins of their files and folders."""
    return [path for path in sorted(model.parent.iterdir()) if not path.name.startswith(".") and _is_data_set(path)]


def _is_data_set(path: Path) -> bool:
    try:
        return bool(numbered_files(path, "input") or numbered_files(path, "output"))
    except OSError as error:
        # Other folders beside a model may be closed to us, but a data set must not drop out unnoticed.
        if path.name.startswith("test_data_set") and not isinstance(error, NotADirectoryError):
            raise
        return False


def stored_values(folder: Path, side: str, ports: Sequence[NodeArg]) -> dict[str, Any]:
    """A value goes to the port that it names, or else to the one at its position."""
    files, names, values = numbered_files(folder, side), [port.name for port in ports], {}
    if len(files) > len(ports):
        raise InvalidArgument(f"{str(folder)!r} has {len(files)} {side} files, but the model has {len(ports)} {side}s")
    for file, port in zip(files, ports, strict=False):
        name, value = read_protobuf(file, port.type)
        name = name if name in names else port.name
        if name in values and names.count(name) == 1:  # A model may list an output twice.
            raise InvalidArgument(f"two files in {str(folder)!r} hold the {side} {name!r}")
        values[name] = value
    return values


def stored_feed(folder: Path, session: Any) -> dict[str, Any]:
    feed = stored_values(folder, "input", [*session.get_inputs(), *session.get_overridable_initializers()])
    if missing := [port.name for port in session.get_inputs() if port.name not in feed]:
        raise InvalidArgument(f"{str(folder)!r} has no file for the inputs {missing}")
    return feed
