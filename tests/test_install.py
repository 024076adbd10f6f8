"""Install as a user does, and run with no compiler and no onnxruntime. It downloads, so `make test-install` runs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, oracle

from examples import digits

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.resources, importlib.util, shutil, sys
import numpy as np
import sardonyx

assert sardonyx.__file__.startswith(sys.prefix)
assert (importlib.resources.files("sardonyx") / "py.typed").is_file()
assert importlib.util.find_spec("onnxruntime") is None
assert not any(map(shutil.which, ["cc", "gcc", "clang", "as", "ld"]))
np.save("python.npy", sardonyx.InferenceSession("model.onnx").run(None, {"image": np.load("image.npy")})[0])
"""


@pytest.mark.skipif(not os.environ.get("SARDONYX_TEST_INSTALL"), reason="it downloads packages: `make test-install`")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_installation_runs_a_model(source, tmp_path):
    """The wheel is built from the working tree, and the git URL gives the last commit."""
    programs = tmp_path / "environment/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    (programs / "git").symlink_to(shutil.which("git"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": str(programs)}

    def run(program, *arguments):
        subprocess.run([programs / program, *arguments], cwd=tmp_path, env=environment, check=True)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "--quiet", "--no-deps", ROOT)
        [requirement] = tmp_path.glob("sardonyx-*-py3-none-any.whl")
    run("pip", "install", "--quiet", "--no-compile", requirement)

    (tmp_path / "model.onnx").write_bytes(digits.model())
    np.save(tmp_path / "image.npy", digits.images(3))
    [expected] = oracle(onnx.load(tmp_path / "model.onnx"), {"image": digits.images(3)})
    run("python", "-c", PROGRAM)
    assert_close(np.load(tmp_path / "python.npy"), expected)
    run("sardonyx", "run", "model.onnx", "--input", "image=image.npy", "--output", "command.npy")
    assert_close(np.load(tmp_path / "command.npy"), expected)
