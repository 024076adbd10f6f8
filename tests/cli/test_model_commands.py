import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import HOSTILE, error, invoke, report, save, succeed
from onnx import helper
from support import assert_close, import_oracle, node, normal

import sardonyx
from sardonyx import InferenceSession
from sardonyx.cli.report import ceilings
from sardonyx.cli.report.ceilings import Ceilings
from sardonyx.cli.report.differences import difference
from sardonyx.cli.report.kernels import kernel_rows, kernel_table
from sardonyx.ops.registry import OPERATORS, Operator
from sardonyx.rewrites import ConvMulFusion, Declined
from sardonyx.runtime.segment import Timing

CONV_FLOPS = 2 * 8 * 4 * 9 * 6 * 6


def network(rng, **options):
    nodes = [
        node("Abs", "x", "a"),
        node("Conv", "a w", "c", name=HOSTILE),
        node("Mul", "c s", "m", name="scale"),
        node("Tanh", "m", "t", name="squash"),
        node("Neg", "t", "n"),
        node("Add", "n s"),
    ]
    weights = {"w": normal(rng, 8, 4, 3, 3) / 4, "s": normal(rng, 8, 1, 1)}
    return save(nodes, {"x": normal(rng, 1, 4, 8, 8)}, weights, **options)


def test_inspect(rng):
    found = report("inspect", network(rng, free=[0]), "--dim", "x_0=3")
    assert found["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["x_0", 4, 8, 8]}]
    assert (found["opsets"], found["parameters"], found["unsupported"]) == ({"ai.onnx": 21}, 296, [])
    assert found["operators"] == dict.fromkeys(["Abs", "Conv", "Mul", "Tanh", "Neg", "Add"], 1)
    assert 3 * CONV_FLOPS <= found["flops"] < 4 * CONV_FLOPS
    assert "not counted" in succeed("inspect", "m.onnx", "--no-run")


def test_inspect_lists_all_that_is_unsupported(rng, monkeypatch):
    def refuse(x):
        raise sardonyx.NotImplemented(f"rank {len(x.shape)} is not supported")

    monkeypatch.setitem(OPERATORS, ("", "Sign"), {1: Operator("", "Sign", 1, refuse)})
    branch = helper.make_graph([node("Inner", "x", "i", domain="my")], "branch", [], [onnx.ValueInfoProto(name="i")])
    nodes = [
        node("Relu", "x", "r"),
        node("Sign", "r", "s"),
        node("Odd", "s", "a", domain="my"),
        node("Odd", "a", "b", domain="my"),
        node("Relu", "b", "c", slope=2),
        node("If", "c", then_branch=branch, else_branch=branch),
    ]
    model = save(nodes, {"x": normal(rng, 2, 3)}, domains={"my": 1})
    found = {entry["operator"]: entry for entry in report("inspect", model, status=1)["unsupported"]}
    assert {name: len(entry["nodes"]) for name, entry in found.items()} == {
        "Sign": 1,
        "my.Odd": 2,
        "Relu": 1,
        "my.Inner": 2,
    }
    assert "rank 2 is not supported" in invoke("inspect", model).stdout


@pytest.mark.parametrize("external", [False, True])
def test_optimize(rng, external):
    model = network(rng, external=external)
    found = report("optimize", model, "out.onnx")
    assert (found["nodes_before"], found["nodes_after"]) == (6, 5)
    assert {"rule": "ConvMulFusion", "node": "Mul node 'scale'", "declined": None} in found["outcomes"]
    assert "declined: a value is not a constant" in succeed("optimize", model, "out.onnx")
    assert "ConvAddFusion declined Add node producing 'y': " in succeed("optimize", model, "-v")
    assert Path("out.onnx.data").exists() == external
    feed = {"x": normal(rng, 1, 4, 8, 8)}
    assert_close(*(InferenceSession(path).run(None, feed)[0] for path in ("out.onnx", model)))


def test_optimize_overwrites_no_input(rng):
    model = network(rng, external=True)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for output in "m.onnx", "m.data", "m":
        assert "is an input" in error("optimize", model, output)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_profile(rng, monkeypatch):
    monkeypatch.setattr(ceilings, "_SIDE", 32)
    monkeypatch.setattr(ceilings, "_STREAM", (32, 32))
    found = report("profile", network(rng), "--runs", 3, "--html", "p.html", "--trace", "t.json")
    [conv] = [row for row in found["kernels"] if f"Conv node {HOSTILE!r}" in row["nodes"] and row["flops"]]
    assert conv["flops"] >= CONV_FLOPS and "Tanh node 'squash'" in conv["nodes"]
    events = json.loads(Path("t.json").read_text())
    assert sum(event["args"]["kernel"] == conv["kernel"] for event in events) == 3

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(Path("p.html").read_text())
    assert {"svg", "circle", "polyline", "table"} <= (names := {tag for tag, _ in tags})
    assert not names & {"script", "img", "link"}
    assert all("src" not in given and given.get("href", "#").startswith("#") for _, given in tags)
    assert f"Conv node {HOSTILE!r}" in texts
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "p.html", "t.json"]


def test_the_kernel_table():
    def run(seconds):
        convs = [Timing("conv", (f"Conv node '{name}'",), seconds, 10**8, 10**6, 1) for name in "ab"]
        return [*convs, Timing("copy", (), 1e-3, 0, 10**7, 1)]

    rows = kernel_rows(map(run, [9e-3, 2e-3, 1e-3]), merge_equal=True)
    assert [" ".join(line.split()) for line in kernel_table(rows, Ceilings(100e9, 40e9)).splitlines()[1:]] == [
        "conv 2 4.000 80.0% 50 0 50% Conv 'a' and 1 more",
        "copy 1 1.000 20.0% 10 25%",
    ]
    assert kernel_table(kernel_rows([run(2e-3)]), top=1).endswith("2 more kernels take 3.000 ms.")


def test_compare_agrees(rng):
    import_oracle()
    found = report("compare", network(rng, external=True), "--runs", 1)
    assert found["outputs"]["y"]["relative_error"] < 1e-5 and found["first_difference"] is None


def first_difference(model):
    import_oracle()
    found = report("compare", model, "--runs", 1, status=1)["first_difference"]
    return found["node"], found["cause"], found["details"]


def test_compare_finds_a_wrong_operator(rng, monkeypatch):
    monkeypatch.setitem(OPERATORS, ("", "Tanh"), OPERATORS["", "Sigmoid"])
    assert first_difference(network(rng)) == ("Tanh node 'squash'", "operator", [])
    assert "First to differ: Tanh node 'squash'" in invoke("compare", "m.onnx", "--runs", 1).stdout


def test_compare_finds_a_wrong_rewrite(rng, monkeypatch):
    def drop_the_factor(self, node, site):
        if len(node.inputs[0].uses()) > 1 or node.inputs[0].is_graph_output():
            raise Declined("the convolution's output is needed elsewhere")
        site.bypass(node, node.inputs[0])

    monkeypatch.setattr(ConvMulFusion, "apply", drop_the_factor)
    assert first_difference(network(rng)) == ("Mul node 'scale'", "rewrite", ["ConvMulFusion rewrote Mul node 'scale'"])


def test_compare_finds_a_wrong_fusion(rng, monkeypatch):
    run = InferenceSession.run

    def wrong_if_fused(self, names, feed):
        kernels = [{origin.split()[0] for origin in timing.origins} for timing in self.profile_kernels(feed)]
        return [y + any({"Conv", "Tanh"} <= operators for operators in kernels) for y in run(self, names, feed)]

    monkeypatch.setattr(InferenceSession, "run", wrong_if_fused)
    where, cause, kernels = first_difference(network(rng))
    assert (where, cause) == ("Tanh node 'squash'", "fusion") and any("Conv node" in kernel for kernel in kernels)


@pytest.mark.parametrize(
    ("actual", "expected", "differs"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1.00001], False),
        ([np.nan, 1], [1.0, 1], True),
        ([np.inf], [-np.inf], True),
        ([1e200], [2e200], True),
        ([1e-9], [0.0], True),
        ([2**60], [2**60 + 1], True),
        ([[1.0]], [1.0], True),
        ([1], [1.0], True),
        ([], [], False),
    ],
)
def test_differences(actual, expected, differs):
    assert difference(np.array(actual), np.array(expected), 1e-4).differs == differs


def test_inspect_prints_each_schedule(rng):
    model = save([node("Conv", "x w")], {"x": normal(rng, 1, 20, 9, 9)}, {"w": normal(rng, 24, 20, 1, 1)})
    [conv] = [kernel for kernel in report("inspect", model, "--plan")["plan"] if "conv" in kernel["label"]]
    assert conv["tasks"] > 0 < conv["cycles"] and "tile=" in conv["schedule"]
    assert conv["schedule"] in succeed("inspect", model, "--plan")
