"""What a start does without on Python 3.15, where imports can be lazy."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import make_model, node

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with Python 3.15")

COMMAND = """
import sys
from sardonyx.cli.main import main
main(sys.argv[1:], standalone_mode=False)
print(*sys.modules)
"""


def python(program, *arguments, **environment):
    command = [sys.executable, "-W", "error", "-c", program, *map(str, arguments)]
    return set(subprocess.check_output(command, env=os.environ | environment, text=True).split())


def test_help_needs_neither_numpy_nor_llvm():
    assert python(COMMAND, "--help") & {"click", "numpy", "llvmlite"} == {"click"}


@pytest.mark.parametrize("command", [["perf", "-I", "-r", 1], ["run", "--random"]], ids=lambda command: command[0])
def test_a_command_on_a_cached_model_needs_no_onnx(command, tmp_path):
    model = tmp_path / "m.onnx"
    model.write_bytes(make_model([node("Neg", "x")], {"x": np.ones(2, np.float32)}).SerializeToString())
    cache = {"SARDONYX_CACHE": "1", "SARDONYX_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (python(COMMAND, *command, model, **cache) & {"onnx", "onnx_ir"} for _ in range(2))
    assert first and not second


def test_the_alias_holds_no_unresolved_import():
    program = """
import sardonyx
sardonyx.alias_onnxruntime()
import onnxruntime
print(*(type(value).__name__ for value in vars(onnxruntime).values()))
"""
    assert python(program) & {"type", "lazy_import"} == {"type"}
