"""A short run of the fuzzer, in a process of its own so that its forks are cheap."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_mutated_models_run_or_are_refused():
    command = [sys.executable, HERE / "fuzzing.py", "--count", "250"]
    # On a large machine, the buffers of OpenBLAS's threads alone would reach the cap on memory.
    environment = os.environ | {"PYTHONPATH": str(HERE.parent), "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert "'ran'" in result.stdout and "'refused'" in result.stdout
