"""Review a change to the compiler by what it generates: `python -m tools.replay [COMMIT]`.

It compiles a fixed set of models for every target, in the working tree and at COMMIT, and lists the kernels, step
tables and packed weights that differ. Nothing runs, so it needs no such processor and no card.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import click
import numpy as np

from sardonyx.codegen.backend import Backend
from sardonyx.compiler.first_run import FirstRun
from sardonyx.compiler.lowering import graph_body
from sardonyx.compiler.tracing import Tracing
from sardonyx.cpu.backend import CpuBackend
from sardonyx.cuda import toolchain as cuda_toolchain
from sardonyx.cuda.backend import CudaBackend
from sardonyx.llvm import toolchain
from sardonyx.processors.costs import FAMILIES
from sardonyx.processors.target import TARGETS
from sardonyx.rewrites import basic_transformer
from sardonyx.runtime.abi import Step
from sardonyx.runtime.program import DeviceKernel, DeviceSegment, Program, Segment
from sardonyx.runtime.segment import Settings, step_rows
from sardonyx.session.models import open_model

from .replay_models import cases

ROOT = Path(__file__).parents[1]
_H100 = SimpleNamespace(multiprocessors=132, capability=90, shared_bytes=227 << 10)

type Record = dict[str, dict[str, list[str]]]  # For each model and target: its kernels, tables and weights.


def _backends() -> Iterator[tuple[str, Backend]]:
    zen5 = replace(TARGETS["avx512vnni"], l2_bytes=1 << 20, costs=FAMILIES["znver5"])
    zen3 = replace(TARGETS["avx2"], costs=FAMILIES["znver3"])
    for name, target in (TARGETS | {"zen3": zen3, "zen5": zen5}).items():
        yield name, CpuBackend(target)
    yield "zen5 fast", CpuBackend(zen5, fast=True)
    yield "cuda", CudaBackend(SimpleNamespace(device=_H100, tuning=False), CpuBackend(zen5))


def _digest(data: bytes | np.ndarray) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else data.tobytes()).hexdigest()[:16]


def _as_cubins(sources: Iterable, _capability: int) -> dict[object, DeviceKernel]:
    return {x: DeviceKernel(np.frombuffer(repr(x).encode(), np.uint8), 0, 0) for x in sources}


def _summary(program: Program) -> dict[str, list[str]]:
    kernels, tables, weights = [], [], []
    for step in program.steps:
        if isinstance(step, Segment):
            names = [step.kernels[number] for number in step_rows(step.table)[:, Step.KERNEL]]
            layout = step.table.tolist(), step.patches.tolist()
        elif isinstance(step, DeviceSegment):
            names = [_digest(step.kernels[call.kernel].image) for call in step.calls]
            layout = step.calls, step.places, step.workspace_bytes
        else:
            continue
        kernels += (f"{info.label}: {name}" for info, name in zip(step.steps, names, strict=True))
        tables.append(_digest(repr((layout, step.shape_function)).encode()))
        weights += (f"{array.dtype}{list(array.shape)}: {_digest(array)}" for array in step.constants)
    return {"kernels": kernels, "tables": tables, "weights": weights}


def _record(name: str) -> Record:
    """A function's name is the hash of its IR, so neither LLVM nor Triton need compile anything."""
    (model, feed), record = dict(cases())[name](), {}
    loaded = open_model(model.SerializeToString(), ())
    graph = loaded.model.graph
    for value in [value for value in graph.inputs if value.name not in feed]:
        graph.inputs.remove(value)
    basic_transformer()(loaded.model)
    with (
        mock.patch.object(toolchain, "compile_module", return_value=b"code"),
        mock.patch.object(cuda_toolchain, "compile_kernels", _as_cubins),
    ):
        for target, backend in _backends():
            settings = Settings()
            tracing = Tracing(graph_body(graph, loaded.model.opset_imports), loaded.inputs, backend, settings)
            record[f"{name} on {target}"] = _summary(tracing.compile(FirstRun(list(feed.values()), settings)))
    return record


def _record_here(patterns: Sequence[str]) -> Record:
    names = [name for name, _ in cases() if not patterns or any(pattern in name for pattern in patterns)]
    with ProcessPoolExecutor() as pool:
        return {key: summary for record in pool.map(_record, names) for key, summary in record.items()}


def _record_at(commit: str) -> Record:
    """Each commit is recorded by its own copy of this tool, and only once."""
    full = subprocess.check_output(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], cwd=ROOT, text=True)
    saved = ROOT / "build" / "replay" / f"{full.strip()}.json"
    if not saved.exists():
        saved.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as tree:
            archive = subprocess.check_output(["git", "archive", full.strip()], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            command = [sys.executable, "-m", "tools.replay", "--write", saved]
            subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": f"{tree}/src"}, check=True)
    return json.loads(saved.read_text())


def differences(old: Record, new: Record) -> Iterator[str]:
    for key in (key for key in new if key in old):
        for part, lines in new[key].items():
            before = old[key][part]
            for change, a, b, c, d in SequenceMatcher(None, before, lines, autojunk=False).get_opcodes():
                if change != "equal":
                    yield from (f"{key}, {part}: - {line}" for line in before[a:b])
                    yield from (f"{key}, {part}: + {line}" for line in lines[c:d])


@click.command(help=__doc__)
@click.argument("commit", default="HEAD")
@click.option("-k", "patterns", multiple=True, help="Only the models with this in their name.")
@click.option("--write", type=click.Path(path_type=Path), help="Save the working tree's record, and compare nothing.")
def main(commit: str, patterns: tuple[str, ...], write: Path | None) -> None:
    new = _record_here(patterns)
    if write:
        write.write_text(json.dumps(new))
        return
    old = _record_at(commit)
    found, compared = list(differences(old, new)), [new[key] for key in new if key in old]
    kernels = sum(len(summary["kernels"]) for summary in compared)
    click.echo("\n".join([*found, f"{len(found)} differences in {len(compared)} programs of {kernels} kernels"]))
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
