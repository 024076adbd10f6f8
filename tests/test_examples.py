"""The examples run as a user would run them. Those for Ray are in test_ray.py."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support import oracle

from examples import digits

ROOT = Path(__file__).parents[1]


def printed(name):
    return subprocess.check_output([sys.executable, "-m", f"examples.{name}"], cwd=ROOT, text=True)


@pytest.mark.parametrize("name", ["first_run", "drop_in", "bound_memory"])
def test_classes_are_those_of_onnx_runtime(name):
    [chances] = oracle(onnx.load_from_string(digits.model()), {"image": digits.images(5)})
    text = printed(name)
    assert f"classes: {chances.argmax(1).tolist()}" in text
    assert name != "drop_in" or "engine: sardonyx" in text


def test_custom_operator():
    assert printed("custom_operator") == "y: [-4.0, 0.0, 0.0, 0.0, 4.0]\n"
