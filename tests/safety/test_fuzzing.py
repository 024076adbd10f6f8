"""A short run of the fuzzer, in a process of its own so that its forks are cheap."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_mutated_models_run_or_are_refused():
    command = [sys.executable, HERE / "fuzzing.py", "--count", "300"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(HERE.parent)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert "'ran'" in result.stdout and "'refused'" in result.stdout
