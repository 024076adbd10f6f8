"""The slow imports that a start does without."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import make_model, node

import sardonyx

lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with Python 3.15")

COMMAND = """
import sys
from sardonyx.cli.main import main
main(sys.argv[1:], standalone_mode=False)
print(*sys.modules)
"""


def python(program, *arguments, **environment):
    command = [sys.executable, "-W", "error", "-c", program, *map(str, arguments)]
    return set(subprocess.check_output(command, env=os.environ | environment, text=True).split())


@lazy_imports
def test_help_needs_neither_numpy_nor_llvm():
    assert python(COMMAND, "--help") & {"click", "numpy", "llvmlite"} == {"click"}


@lazy_imports
@pytest.mark.parametrize("command", [["perf", "-I", "-r", 1], ["run", "--random"]], ids=lambda command: command[0])
def test_a_command_on_a_cached_model_needs_no_onnx(command, tmp_path):
    model = tmp_path / "m.onnx"
    model.write_bytes(make_model([node("Neg", "x")], {"x": np.ones(2, np.float32)}).SerializeToString())
    cache = {"SARDONYX_CACHE": "1", "SARDONYX_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (python(COMMAND, *command, model, **cache) & {"onnx", "onnx_ir"} for _ in range(2))
    assert first and not second


@lazy_imports
def test_the_alias_holds_no_unresolved_import():
    program = """
import sardonyx
sardonyx.alias_onnxruntime()
import onnxruntime
print(*(type(value).__name__ for value in vars(onnxruntime).values()))
"""
    assert python(program) & {"type", "lazy_import"} == {"type"}


def test_lazy_modules_are_ones_that_the_file_imports():
    root, checked = Path(sardonyx.__file__).parent, 0
    for path in (path for path in root.rglob("*.py") if "__lazy_modules__" in path.read_text()):
        package, body = ".".join(path.relative_to(root.parent).parts[:-1]), ast.parse(path.read_text()).body
        lazy = next(ast.literal_eval(x.value) for x in body if ast.unparse(x).startswith("__lazy_modules__"))
        names = [alias.name for x in body if isinstance(x, ast.Import) for alias in x.names]
        names += ["." * x.level + (x.module or "") for x in body if isinstance(x, ast.ImportFrom)]
        assert set(lazy) <= {importlib.util.resolve_name(name, package) for name in names}
        checked += 1
    assert checked


@pytest.mark.parametrize("command", ["run", "inspect", "optimize"])
def test_a_model_with_free_sizes_needs_no_sympy(command, tmp_path):
    model = make_model([node("Neg", "x")], {"x": np.ones((2, 2), np.float32)})
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["batch", "past + 1"], strict=True):
        dim.dim_param = name
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert python(COMMAND, command, path, SARDONYX_CACHE="0") & {"onnx_ir", "sympy"} == {"onnx_ir"}


SYMBOLIC_SIZES = """
import builtins, importlib, pickle, sys
from concurrent.futures import ThreadPoolExecutor

def use_onnx_ir():
    import onnx_ir as ir
    size = ir.SymbolicDim("max(n, 2) + min(n, 3) + floor(n / 2) + mod(n, 4) + sqrt(n)") * 2
    assert size.evaluate({"n": 9}) == pickle.loads(pickle.dumps(size)).evaluate({"n": 9}) == 40
    import sympy
    assert ir.SymbolicDim(sympy.Symbol("n") + 1).value == "n + 1"
    assert ir.SymbolicDim.evaluate.__builtins__ is vars(builtins)

def use_sympy():
    import sympy
    assert sympy is sys.modules["sympy"] and type(sympy) is type(sys)
    assert isinstance(sympy.Max(sympy.Symbol("n"), 1), sympy.Max)

def load_compiler():
    import sardonyx.session.prepared

"""


@pytest.mark.parametrize(
    "order",
    [
        "use_onnx_ir(); use_sympy(); load_compiler()",
        "use_sympy(); load_compiler()",
        "load_compiler(); assert 'sympy' not in sys.modules",
        "import sardonyx; list(ThreadPoolExecutor(3).map(lambda f: f(), [load_compiler, use_sympy, use_onnx_ir]))",
    ],
    ids=["onnx-ir first", "sympy first", "sardonyx first", "threads"],
)
def test_a_users_own_symbolic_sizes_and_sympy_work(order):
    assert python(f"{SYMBOLIC_SIZES}{order}; use_onnx_ir(); use_sympy(); print('done')") == {"done"}
