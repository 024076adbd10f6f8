"""The `test` command and the Phoronix profile, which both read the ONNX test layout."""

import errno
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from commands import error, invoke, report, save, succeed
from onnx import TensorProto, helper, numpy_helper
from support import make_model, node

PROFILE = Path(__file__).parents[2] / "phoronix" / "sardonyx"
X = np.array([100, 0, np.nan], np.float32)


def case(model, outputs=(-X,), operator=("Neg", ""), x=X):
    folder = Path(model).parent
    for number, y in enumerate(outputs):
        (data := folder / f"test_data_set_{number}").mkdir(parents=True)
        onnx.save_tensor(numpy_helper.from_array(x, "another name"), data / "input_0.pb")
        onnx.save_tensor(numpy_helper.from_array(y), data / "output_0.pb")
        (data / "._input_0.pb").write_bytes(b"macOS")
    (folder / "._model.onnx").write_bytes(b"macOS")
    save([node(operator[0], "x", domain=operator[1])], {"x": x}, path=model, domains={"com.microsoft": 1})


def test_outcomes_and_summary():
    case("suite/test_good/model.onnx", [-X, -X * 1.0009 + 9e-4])
    case("suite/deep/bad/net.onnx", [-X * 1.002, np.nan_to_num(-X), -X[None], -X.astype(np.float64)])
    case("suite/absent/model.onnx", operator=("Absent", "com.microsoft"))
    result = invoke("test", "suite", "-j", 2, "-c", 2, "-r", 2, "-xAM", "-e", "cpu")
    assert result.exit_code == 1
    assert result.stdout.endswith(
        "\tModels: 3\n\tTotal test cases: 7\n\t\tSucceeded: 2\n\t\tNot implemented: 1\n\t\tFailed: 4\n"
        "Failed Test Cases:absent, bad\n"
    )
    for reason in "1 of 3 elements: element 0 is -100.0", "element 2 is nan", "shape is [3]", "type is float32":
        assert reason in result.stdout
    assert "Succeeded: 2" in succeed("test", "suite", "-n", "good", "-o", 0)
    assert "no test named 'other'" in error("test", "suite", "-n", "other")


def test_tolerances():
    case("loose/model.onnx", [-X * 1.01])
    assert report("test", "loose", status=1)["failed"] == 1
    assert report("test", "loose", "-t", 0.02)["succeeded"] == 1
    Path("loose/config.txt").write_text("per_sample_tolerance: 1.5\r\npost_processing: true\r\n")
    assert report("test", "loose")["succeeded"] == 1
    case("exact/model.onnx", [np.array([-100001])], x=np.array([100000]))
    assert report("test", "exact", status=1)["failed"] == 1


def test_checking_nothing_is_no_success():
    assert "no .onnx file" in error("test", ".")
    case("one/model.onnx")
    Path("one/test_data_set_0/output_0.pb").unlink()
    assert "no output_N.pb" in report("test", "one", status=1)["cases"][0]["reason"]
    shutil.rmtree("one/test_data_set_0")
    assert report("test", "one", status=1)["failed"] == 1


@pytest.mark.parametrize("name", ["other.onnx", "config.txt", "test_data_set_1"])
def test_what_cannot_be_reached_fails_with_the_reason(name):
    case("one/model.onnx")
    Path("one/unrelated").symlink_to("unrelated")
    assert report("test", "one")["succeeded"] == 1
    Path("one", name).symlink_to(name)
    assert os.strerror(errno.ELOOP) in str(report("test", "one", status=1)["cases"])


def test_an_output_that_is_listed_twice():
    case("twice/model.onnx")
    save([node("Neg", "x")], {"x": X}, path="twice/model.onnx", outputs=["y", "y"])
    shutil.copy("twice/test_data_set_0/output_0.pb", "twice/test_data_set_0/output_1.pb")
    assert report("test", "twice")["succeeded"] == 1


def test_sequences_and_more_than_ten_inputs():
    inputs = {f"x{n}": np.array([n], np.float32) for n in range(12)}
    model = make_model([node("SequenceConstruct", " ".join(inputs))], inputs)
    model.graph.output[0].CopyFrom(helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None))
    onnx.save(model, "model.onnx")
    Path("data").mkdir()
    for n, x in enumerate(inputs.values()):
        onnx.save_tensor(numpy_helper.from_array(x), f"data/input_{n}.pb")
    Path("data/output_0.pb").write_bytes(numpy_helper.from_list(list(inputs.values())).SerializeToString())
    assert report("test", ".")["succeeded"] == 1


def test_the_phoronix_profile_scores_inferences_per_minute(tmp_path):
    test, results, downloads = (
        ElementTree.parse(PROFILE / f"{name}.xml") for name in ("test-definition", "results-definition", "downloads")
    )
    models, devices = test.iterfind(".//Option")
    archives = [package.findtext("FileName") for package in downloads.iterfind(".//Package")]
    for entry, archive in zip(models.iterfind(".//Entry"), archives, strict=True):
        assert archive == f"{entry.findtext('Name')}.tar.gz"
        case(f"packed/{entry.findtext('Value')}")
        shutil.make_archive(entry.findtext("Name"), "gztar", "packed")
        shutil.rmtree("packed")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"HOME": str(tmp_path), "LOG_FILE": "a log", "PATH": path}
    subprocess.run([PROFILE / "install.sh"], env=environment, check=True)
    assert Path("install-exit-status").read_text() == "0\n"
    for entry in models.iterfind(".//Entry"):
        for flags in [], ["-I"]:
            assert report("perf", entry.findtext("Value"), "-r", 2, *flags)["total_inference_requests"] == 2

    duration = shlex.split(test.findtext(".//PostArguments"))
    assert (duration, test.findtext(".//TimesToRun")) == (["-t", "120"], "3")
    device = shlex.split(devices.findtext("ArgumentPrefix") + devices.findtext(".//Value"))
    command = [f"./{test.findtext('.//Executable')}", models.findtext(".//Value"), *device, *duration, "-r", "14"]
    subprocess.run(command, env=environment, check=True)
    assert Path("test-exit-status").read_text() == "0\n"
    template = re.escape(results.findtext(".//OutputTemplate")).replace(re.escape("#_RESULT_#"), r"(\S+)")
    [count] = re.findall(f"^{template}$", Path("a log").read_text(), re.MULTILINE)
    assert int(count) / int(results.findtext(".//DivideResultBy")) == 7
