import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper
from support import make_model, node

from sardonyx.cli.main import main

NUMBER = r"[\d.e+-]+"
LINES = [
    f"Session creation time cost: {NUMBER} s",
    r"First inference time cost: \d+ ms",
    f"Total inference time cost: {NUMBER} s",
    r"Total inference requests: \d+",
    f"Average inference time cost: {NUMBER} ms",
    f"Total inference run time: {NUMBER} s",
    f"Number of inferences per second: {NUMBER}",
    r"Avg CPU usage: \d+ %",
    r"Peak working set size: \d+ bytes",
    *(f"{name} Latency: {NUMBER} s" for name in ("Min", "Max", "P50", "P90", "P95", "P99", "P999")),
]


@pytest.fixture
def model(tmp_path):
    x = np.ones((2, 3), np.float32)
    path = tmp_path / "zoo model" / "model.onnx"
    (path.parent / "test_data_set_0").mkdir(parents=True)
    onnx.save(make_model([node("Add", "x w")], {"x": x}, {"w": x[0]}, free=True), path)
    onnx.save_tensor(numpy_helper.from_array(x), path.parent / "test_data_set_0" / "input_0.pb")
    return path


def perf(*arguments):
    return CliRunner().invoke(main, ["perf", *map(str, arguments)])


def test_result_lines(model):
    result = perf(model, "-e", "cpu", "-P", "-t", "0.05")
    assert result.exit_code == 0
    for pattern, line in zip(LINES, result.output.splitlines(), strict=True):
        assert re.fullmatch(pattern, line)


def test_counted_runs_on_several_threads_and_a_result_file(model, tmp_path):
    result = perf("-t", 9, "-r", 7, "-c", 3, "-x", 1, "-zDAM", "-C", "a|b c|d", model, tmp_path / "results.csv")
    assert "Total inference requests: 7\n" in result.output
    rows = [line.split(",") for line in (tmp_path / "results.csv").read_text().splitlines()]
    assert [(row[0], row[4]) for row in rows] == [("zoo model", str(n)) for n in range(7)]


def test_generated_inputs_saved_model_and_profile(model, tmp_path):
    result = perf(model, "-I", "-S", 1, "-f", "x_1:3", "-r", 2, "-u", tmp_path / "out.onnx", "-p", tmp_path / "trace")
    assert result.exit_code == 0
    assert [n.op_type for n in onnx.load(tmp_path / "out.onnx").graph.node] == ["Add"]
    assert json.loads(next(tmp_path.glob("trace*.json")).read_text())


def test_only_creating_the_session(model):
    assert re.fullmatch(LINES[0], perf(model, "-n").output.strip())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-e", "cuda"], "not available"), (["-I", "-f", "x_1:2"], "broadcast"), (["-f", "x"], "NAME:SIZE")],
)
def test_errors_are_one_line(model, arguments, message):
    result = perf(model, "-r", 1, *arguments)
    assert result.exit_code != 0
    assert message in result.output.splitlines()[-1]


def test_missing_files(model):
    assert "No such file" in perf(model.with_name("absent.onnx")).output
    (model.parent / "test_data_set_0" / "input_0.pb").unlink()
    assert "pass -I" in perf(model).output


def test_json(model):
    figures = json.loads(perf(model, "-r", 3, "-v", "--json").stdout)
    assert figures["total_inference_requests"] == 3
    assert len(figures) == len(LINES)


def test_the_model_is_never_written_to(model):
    before = model.read_bytes()
    assert "is an input" in perf(model, model, "-r", 1).output
    assert "is an input" in perf(model, "-u", model, "-r", 1).output
    assert model.read_bytes() == before
