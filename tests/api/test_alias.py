import subprocess
import sys

import numpy as np
import pytest
from support import import_oracle, make_model, node

import sardonyx
from sardonyx.api.type_helper import TypeHelper

SCRIPT = """
import importlib.util, sys
import numpy as np
import onnxruntime as ort
import onnxruntime.backend
from onnxruntime import *
from onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, NotImplemented, RuntimeException
)
from onnxruntime.transformers.io_binding_helper import TypeHelper
import sardonyx, sibling

assert __name__ == "__main__" and InferenceSession is sardonyx.InferenceSession and NoSuchFile is sardonyx.NoSuchFile
assert tuple(map(int, ort.__version__.split("."))) >= (1, 20) and importlib.util.find_spec("onnxruntime")
assert importlib.util.find_spec("onnxruntime.quantization") is None
sardonyx.alias_onnxruntime()
assert sys.modules["onnxruntime"] is ort
ort.disable_telemetry_events(), ort.preload_dlls(), ort.set_seed(1)
session = ort.InferenceSession(sys.argv[1])
kind = TypeHelper.ort_type_to_numpy_type(TypeHelper.get_input_type(session, "x"))
print(session.run(None, {"x": np.ones(2, kind)})[0].tolist(), sys.argv[2:])
sys.exit(3)
"""


def test_exec_runs_a_script_that_was_written_for_onnx_runtime(tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "m.onnx").write_bytes(make_model([node("Neg", "x")], {"x": np.ones(2, np.float32)}).SerializeToString())
    command = [sys.executable, "-m", "sardonyx", "exec", tmp_path / "app.py", tmp_path / "m.onnx", "--help", "-x"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stdout, done.returncode) == ("[-1.0, -1.0] ['--help', '-x']\n", 3), done.stderr


def test_the_alias_refuses_to_follow_the_real_package():
    onnxruntime = import_oracle()
    with pytest.raises(RuntimeError, match="already been imported"):
        sardonyx.alias_onnxruntime()
    assert sys.modules["onnxruntime"] is onnxruntime
    assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is not sardonyx.Fail


def test_type_names_convert():
    assert TypeHelper.ort_type_to_numpy_type("tensor(float16)") is np.float16
    assert TypeHelper.ort_type_to_onnx_type("tensor(int64)") == 7
    assert TypeHelper.torch_type_to_numpy_type("torch.bool") is np.bool_
    with pytest.raises(ValueError, match="SEQ"):
        TypeHelper.ort_type_to_numpy_type("seq(tensor(float))")
