from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, labels, make_model, node, normal, oracle, session

import sardonyx
from sardonyx import GraphOptimizationLevel, rewrites

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def op_types(model):
    return [item.op_type for item in model.graph.node]


def assert_same_results(model, rewritten, feed, tolerance=1e-5):
    for actual, expected in zip(oracle(rewritten, feed), oracle(model, feed), strict=True):
        assert_close(actual, expected, tolerance)


def layer(rng, rank=2, bias=True, dtype=np.float32):
    """A feed and the weights for `CONV`, `NORMALIZE`, and operands `k` and `flat` with a value for each channel."""
    weights = {"w": normal(rng, 4, 3, *[3] * rank), "k": normal(rng, 4, *[1] * rank), "flat": normal(rng, 4)}
    weights |= {"gain": normal(rng, 4), "offset": normal(rng, 4), "mean": normal(rng, 4), "var": 1 + rng.random(4)}
    weights |= {"b": normal(rng, 4)} if bias else {}
    return {"x": normal(rng, 2, 3, *[6] * rank).astype(dtype)}, {k: v.astype(dtype) for k, v in weights.items()}


CONV, NORMALIZE = node("Conv", "x w b", "c"), node("BatchNormalization", "c gain offset mean var", epsilon=0.01)
FOLLOWERS = {
    rewrites.ConvBatchNormalizationFusion: NORMALIZE,
    rewrites.ConvMulFusion: node("Mul", "k c"),
    rewrites.ConvAddFusion: node("Add", "c k"),
}


@pytest.mark.parametrize("rule", FOLLOWERS)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_fusion_on_its_own(rng, rule, rank, bias, dtype):
    feed, weights = layer(rng, rank, bias, dtype)
    model = make_model([CONV if bias else node("Conv", "x w", "c"), FOLLOWERS[rule]], feed, weights)
    fused = sardonyx.optimize(model, transformers=[rule()], built_in=False)
    assert op_types(fused) == ["Conv"]
    assert_same_results(model, fused, feed, 1e-5 if dtype == np.float32 else 3e-3)


@pytest.mark.parametrize("bias", [True, False])
def test_a_whole_chain_becomes_one_convolution(rng, bias):
    feed, weights = layer(rng, bias=bias)
    nodes = [
        CONV if bias else node("Conv", "x w", "c"),
        node("BatchNormalization", "c gain offset mean var", "n"),
        node("Constant", "", "axes", value_ints=[1, 2]),
        node("Unsqueeze", "flat axes", "u"),
        node("Mul", "n u", "m"),
        node("Identity", "m", "i"),
        node("Add", "i k"),
    ]
    model = make_model(nodes, feed, weights)
    rules = [rewrites.UnsqueezeElimination(), rewrites.IdentityElimination(), *(rule() for rule in FOLLOWERS)]
    for fused in sardonyx.optimize(model), sardonyx.optimize(model, transformers=rules, built_in=False):
        assert (op_types(fused), len(fused.graph.initializer)) == (["Conv"], 2)
        assert_same_results(model, fused, feed)
    assert_close(session(model).run(None, feed)[0], oracle(model, feed)[0])


@pytest.mark.parametrize(
    "name",
    [
        "abs-id-max",
        "fusion-fuse-conv-bn-mul-add-unsqueeze",
        "fusion-fuse-conv-bn-mul-add-unsqueeze-no-bias",
        "fusion-fuse-conv-bn-no-bias",
        "fusion-fuse-conv-mul-no-bias",
        "fusion-fuse-conv-add-no-bias",
        "fusion-fuse-conv-add-mul-3d",
    ],
)
def test_the_fixtures_of_onnx_runtime(name, tmp_path):
    folder = CORPUS / f"transform-{name}"
    if not folder.is_dir():
        pytest.skip("ONNX Runtime's test models are not in ../shared/corpus")
    options = sardonyx.SessionOptions(optimized_model_filepath=tmp_path / "saved.onnx")
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_BASIC
    model = sardonyx.InferenceSession(folder / "model.onnx", options)
    inputs, expected = (
        [numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(folder.glob(f"test_data_set_0/{side}_*.pb"))]
        for side in ("input", "output")
    )
    feed, saved = (
        {port.name: x for port, x in zip(model.get_inputs(), inputs, strict=True)},
        onnx.load(tmp_path / "saved.onnx"),
    )
    assert not {"Identity", "Unsqueeze", "BatchNormalization", "Mul", "Add"} & set(op_types(saved))
    for actual, wanted in zip(model.run(None, feed) + oracle(saved, feed), expected * 2, strict=True):
        assert_close(actual, wanted)


def assert_declined(model, rule, reason):
    report = []
    result = sardonyx.optimize(model, report=report)
    assert op_types(result) == op_types(model)
    assert result.graph.initializer == model.graph.initializer
    assert any(outcome.rule == rule.__name__ and reason in outcome.declined for outcome in report), report


@pytest.mark.parametrize("rule", FOLLOWERS)
@pytest.mark.parametrize("case", ["output", "user", "user in a subgraph", "overridable weight", "overridable operand"])
def test_a_fusion_declines_what_others_can_see(rng, rule, case):
    feed, weights = layer(rng)
    nodes, outputs, reason = [CONV, FOLLOWERS[rule]], ["y"], "needed elsewhere"
    if case == "output":
        outputs.append("c")
    elif case.startswith("user"):
        branch = helper.make_graph([node("Neg", "c", "t")], "branch", [], [onnx.ValueInfoProto(name="t")])
        nodes.append(
            node("Neg", "c", "z") if case == "user" else node("If", "go", "z", then_branch=branch, else_branch=branch)
        )
        feed["go"] = np.array(True)
        outputs.append("z")
    else:
        name = "w" if case.endswith("weight") else "mean" if FOLLOWERS[rule] is NORMALIZE else "k"
        feed[name], reason = weights[name], f"{name!r} is not a constant"
    assert_declined(make_model(nodes, feed, weights, outputs), rule, reason)


@pytest.mark.parametrize("rule", [rewrites.ConvMulFusion, rewrites.ConvAddFusion])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4, 1), (2, 4, 1, 1), (2, 1, 1, 1), (1, 1, 4, 1, 1), (1,) * 5])
def test_a_fusion_declines_a_broadcast_that_is_not_by_channel(rng, rule, shape):
    feed, weights = layer(rng)  # the result is (2, 4, 4, 4), so each of these broadcasts
    assert_declined(
        make_model([CONV, FOLLOWERS[rule]], feed, weights | {"k": normal(rng, *shape)}), rule, "each channel"
    )


def test_a_fusion_declines_to_overflow(rng):
    feed, weights = layer(rng, dtype=np.float16)
    weights["k"][:] = 60000
    assert_declined(make_model([CONV, node("Mul", "c k")], feed, weights), rewrites.ConvMulFusion, "finite")


def test_normalization_in_training_mode_stays(rng):
    training = node("BatchNormalization", "c gain offset mean var", "y m v", training_mode=1)
    assert_declined(make_model([CONV, training], *layer(rng)), rewrites.ConvBatchNormalizationFusion, "training")


def test_a_shared_weight_is_not_changed(rng):
    feed, weights = layer(rng)
    model = make_model([CONV, node("Mul", "c k"), node("Conv", "x w b", "z")], feed, weights, ["y", "z", "w"])
    fused = sardonyx.optimize(model)
    assert op_types(fused) == ["Conv", "Conv"]
    np.testing.assert_array_equal(session(fused).run(["w"], feed)[0], weights["w"])
    assert_close(session(fused).run(["z"], feed)[0], session(model, optimize=False).run(["z"], feed)[0])


def test_an_overridable_weight_can_be_fed_after_its_default_was_fused(rng):
    feed, weights = layer(rng)
    model = make_model([CONV, node("Mul", "c k")], feed | {"k": weights["k"]}, weights)
    running, saved = session(model), sardonyx.optimize(model)
    for inputs in feed, feed | {"k": -weights["k"]}, feed:
        assert_close(running.run(None, inputs)[0], oracle(model, inputs)[0])
        assert_same_results(model, saved, inputs)


def test_identities_go_but_outputs_keep_their_names():
    nodes = [node("Identity", "x", "a"), node("Abs", "a", "b"), node("Identity", "b", "y")]
    nodes += node("Identity", "y", "again"), node("Identity", "x", "echo")
    model = make_model(nodes, {"x": X}, outputs=["y", "again", "echo"])
    result = sardonyx.optimize(model)
    assert [(item.op_type, *item.input, *item.output) for item in result.graph.node] == [
        ("Abs", "x", "y"),
        ("Identity", "y", "again"),
        ("Identity", "x", "echo"),
    ]


def test_an_unsqueeze_of_an_input_stays():
    model = make_model([node("Unsqueeze", "x axes", "u"), node("Neg", "u")], {"x": X}, {"axes": np.array([0])})
    assert_declined(model, rewrites.UnsqueezeElimination, "'x' is not a constant")


def test_off_means_off(rng):
    feed, weights = {"x": normal(rng, 1, 32, 32, 32)}, {"w": normal(rng, 32, 32, 3, 3), "k": normal(rng, 32, 1, 1)}
    model = make_model([node("Conv", "x w", "c"), node("Mul", "c k", "m"), node("Relu", "m")], feed, weights)
    assert op_types(sardonyx.optimize(model, 0, transformers=[pytest.fail])) == op_types(model)
    timings = session(model, optimize=False).profile_kernels(feed)
    assert max(len(timing.origins) for timing in timings) == 1
    assert {timing.origins[0].split()[0] for timing in timings if timing.origins} == {"Conv", "Mul", "Relu"}
    assert not any("winograd" in timing.label.lower() for timing in timings)
    assert any("winograd" in label.lower() for label in labels(session(model), feed))
