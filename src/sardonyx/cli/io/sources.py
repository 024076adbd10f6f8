"""The MODEL argument: a path, or a file on the Hugging Face Hub."""

from pathlib import Path, PurePosixPath

import click

from ...errors import InvalidArgument, NoSuchFile
from ..extras import require

_SCHEME = "hf://"


def _locate(_context: click.Context, _parameter: click.Parameter, model: str) -> Path:
    return _download(model) if model.startswith(_SCHEME) else Path(model)


model_argument = click.argument("model", callback=_locate)


def _download(address: str) -> Path:
    parts = address.removeprefix(_SCHEME).split("/")
    if len(parts) < 3 or not all(parts) or ".." in parts:
        raise InvalidArgument(f"{address!r} is not of the form hf://OWNER/REPO/FILE")
    hub = require("huggingface_hub", "hub", f"loading {address}")
    repository, _, revision = "/".join(parts[:2]).partition("@")

    def fetch(file: PurePosixPath, revision: str | None) -> Path:
        try:
            return Path(hub.hf_hub_download(repository, str(file), revision=revision))
        except Exception as error:  # The client lets through the errors of its transports, which share no base.
            reason = " ".join(str(error).split())
            raise NoSuchFile(f"cannot download {str(file)!r} from {repository!r}: {reason}") from error

    file = PurePosixPath(*parts[2:])
    path = fetch(file, revision or None)
    commit = path.parents[len(file.parts) - 1].name  # The weights must land in the same snapshot.
    for location in weight_files(path):
        fetch(file.parent / location, commit)
    return path


def weight_files(model: Path) -> list[PurePosixPath]:
    """Returns the external data files inside the model's folder. The loader explains any fault in the model."""
    from ...graph.files import external_locations  # It imports onnx, which a cached model does without.

    places = map(PurePosixPath, external_locations(model))
    return [place for place in places if place.parts and not place.is_absolute() and ".." not in place.parts]
