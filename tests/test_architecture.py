import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import sardonyx

ROOT = Path(sardonyx.__file__).parent
SHARED = ["errors", "maps", "ports", "containment", "image"]
MACHINE_SIDE = ["runtime", "cache", "symbolic", "tensors", "plan", "processors", "llvm", "codegen", "cpu", "cuda"]
LAYERS = [*SHARED, *MACHINE_SIDE, "graph", "ops", "rewrites", "compiler", "session", "api"]


def imports(path):
    package = ["sardonyx", *path.relative_to(ROOT).parts[:-1]]
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            parents = package[: len(package) + 1 - statement.level] if statement.level else []
            yield from (".".join(filter(None, [*parents, statement.module, alias.name])) for alias in statement.names)


def imported_by(layer):
    return {name for path in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")] for name in imports(path)}


@pytest.mark.parametrize("layer", LAYERS[3:])
def test_imports_point_one_way(layer):
    used = {name.split(".")[1] for name in imported_by(layer) if name.startswith("sardonyx.")}
    assert used - {"__version__"} <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("layer", MACHINE_SIDE)
def test_the_machine_side_knows_nothing_of_onnx(layer):
    assert not {name.split(".")[0] for name in imported_by(layer)} & {"onnx", "onnx_ir"}


def test_no_other_engine_computes():
    names = {name for path in ROOT.rglob("*.py") for name in imports(path)}
    assert not [name for name in names if name.startswith(("onnxruntime", "openvino", "torch", "onnx.reference"))]


def test_no_folder_has_more_than_16_files():
    counts = Counter(path.parent for path in ROOT.rglob("*.py"))
    assert not [folder for folder, count in counts.items() if count > 16]


def test_emitters_read_no_hint():
    """Only choosers may look at the sizes of the run that a program is compiled for."""
    folders = "llvm", "cpu/gemm", "cpu/kernels", "cuda/kernels"
    names = {name for folder in folders for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    readers = ("hint", "typical", "hinted_stride", "simplified")
    assert not [name for name in names if name.rpartition(".")[2] in readers or ".scheduling" in name]


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError names the modules of a circle.
