"""Published packages, unmodified, on both engines: their results, and their times end to end."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from .cases import BUILD
from .client_programs import PROGRAMS, VOICE
from .race import relative_error
from .report import Table

ENGINES = "sardonyx", "onnxruntime"
_MINILM = (
    "Xenova/all-MiniLM-L6-v2",
    ["onnx/model.onnx", "config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"],
)
_DOWNLOADS = {
    "fastembed": _MINILM,
    "optimum-features": _MINILM,
    "piper": ("rhasspy/piper-voices", [VOICE, f"{VOICE}.json"]),
}


class Unavailable(Exception):
    """A client's package or model is not at hand."""


@dataclass(frozen=True)
class Outcome:
    first: float  # seconds from the first import to the first results
    warm: float  # the median repeat
    arrays: dict[str, np.ndarray]


def _program(*arguments: object) -> None:
    command = [sys.executable, "-m", "bench.client_programs", *map(str, arguments)]
    cold = os.environ | {"SARDONYX_CACHE": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=cold, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")


def _model_folder(name: str) -> Path:
    if name in _DOWNLOADS:
        from huggingface_hub import hf_hub_download

        repository, files = _DOWNLOADS[name]
        try:
            paths = [hf_hub_download(repository, file) for file in files]
        except OSError as error:
            raise Unavailable(f"{repository} cannot be downloaded: {error}") from error
        return Path(paths[0].removesuffix(files[0]))
    folder = BUILD / "clients" / name
    if name.startswith("optimum") and not folder.exists():
        _program("export", name, folder.with_suffix(".partial"))
        folder.with_suffix(".partial").rename(folder)
    return folder


def outcomes(name: str, repeats: int = 0) -> list[Outcome]:
    """One for each engine, from a process of its own."""
    if not find_spec(package := name.split("-")[0]):
        raise Unavailable(f"{package} is not installed")
    folder, found = _model_folder(name), []
    with tempfile.TemporaryDirectory() as scratch:
        for engine in ENGINES:
            _program("run", name, engine, folder, path := Path(scratch, f"{engine}.npz"), repeats)
            with np.load(path) as saved:
                arrays = dict(saved)
            found.append(Outcome(float(arrays.pop("first")), float(arrays.pop("warm")), arrays))
    return found


def difference(ours: Outcome, theirs: Outcome) -> float:
    """The largest relative error. It is infinite if a name, a shape or a text differs."""

    def error(actual: np.ndarray, expected: np.ndarray) -> float:
        if expected.dtype.kind == "U":
            return 0 if np.array_equal(actual, expected) else np.inf
        return relative_error(actual, expected)

    if ours.arrays.keys() != theirs.arrays.keys():
        return np.inf
    return float(np.max([error(ours.arrays[key], expected) for key, expected in theirs.arrays.items()]))


def tolerance(name: str) -> float:
    return 1e-3 if name == "piper" else 1e-4  # as for the same models in the sequence benchmarks


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PROGRAMS)))
@click.option("--repeats", default=9, show_default=True, type=click.IntRange(1))
def clients(names: tuple[str, ...], repeats: int) -> None:
    """Published packages end to end, with their own thread settings. The first result includes imports and loading."""
    wrong = []
    table = Table("Client", "Sardonyx ms", "ONNX Runtime ms", "x ORT", "Error", "First s", "ORT first s")
    for name in names or PROGRAMS:
        try:
            ours, theirs = outcomes(name, repeats)
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}", file=sys.stderr)
            continue
        error = difference(ours, theirs)
        times = f"{ours.warm * 1e3:.1f}", f"{theirs.warm * 1e3:.1f}", f"{theirs.warm / ours.warm:.2f}"
        table.row(name, *times, f"{error:.0e}", f"{ours.first:.1f}", f"{theirs.first:.1f}")
        if not error <= tolerance(name):
            wrong.append(name)
    if wrong:
        sys.exit(f"These differ from ONNX Runtime: {', '.join(wrong)}")
