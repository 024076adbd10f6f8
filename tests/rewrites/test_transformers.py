"""Users' own rules, and saving what the rules leave."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import import_oracle, make_model, node, normal, oracle

import sardonyx
from sardonyx import GraphOptimizationLevel
from sardonyx.rewrites import Declined, IdentityElimination, Rule, RuleBasedTransformer

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def load(model, *transformers, **options):
    settings = sardonyx.SessionOptions(**options)
    for transformer in transformers:
        settings.register_graph_transformer(transformer)
    return sardonyx.InferenceSession(model.SerializeToString(), settings)


class Spy(Rule):
    def __init__(self):
        self.seen = []

    def apply(self, node, site):
        self.seen.append(node.op_type)
        raise Declined("it only looks")


class TwiceAsMul(Rule):
    domain, op_types = "mine", ("Twice",)

    def apply(self, node, site):
        site.bypass(node, site.add_node(node, "Mul", [node.inputs[0], site.add_constant(node, np.float32(2))]))


def with_a_loop(body_nodes, outer_nodes=(), carried="a"):
    inputs = [("i", TensorProto.INT64), ("go", TensorProto.BOOL), (carried, TensorProto.FLOAT)]
    sides = inputs, [("on", TensorProto.BOOL), ("b", TensorProto.FLOAT)]
    ports = (
        [helper.make_tensor_value_info(name, kind, None if kind == 1 else []) for name, kind in side] for side in sides
    )
    body = helper.make_graph([node("Identity", "go", "on"), *body_nodes], "body", *ports)
    return make_model([*outer_nodes, node("Loop", "n _ x", body=body)], {"x": X}, {"n": np.array(2)})


@pytest.mark.parametrize("level", GraphOptimizationLevel)
def test_a_users_transformer_runs_at_every_level_but_off(level):
    spy, transformer = Spy(), RuleBasedTransformer()
    transformer.register(spy, "Identity", "Max")
    transformer.register(IdentityElimination())
    model = make_model([node("Abs", "x", "a"), node("Identity", "a", "i"), node("Max", "i x")], {"x": X})
    np.testing.assert_array_equal(
        load(model, transformer, graph_optimization_level=level).run(None, {"x": X})[0], abs(X)
    )
    assert spy.seen == (["Identity", "Max"] if level else [])


def test_a_rule_may_replace_an_unknown_operator_anywhere():
    model = with_a_loop([node("Twice", "a", "b", domain="mine")])
    model.opset_import.append(helper.make_opsetid("mine", 1))
    np.testing.assert_array_equal(load(model, TwiceAsMul()).run(None, {"x": X})[0], 4 * X)
    np.testing.assert_array_equal(oracle(sardonyx.optimize(model, transformers=[TwiceAsMul()]), {"x": X})[0], 4 * X)


def test_any_function_of_a_model_is_a_transformer():
    def negate_instead(model):
        model.graph.node(0).op_type = "Neg"

    model = make_model([node("Abs", "x")], {"x": X})
    np.testing.assert_array_equal(load(model, negate_instead).run(None, {"x": X})[0], -X)


def test_a_faulty_transformer_is_named():
    class Meddler(Rule):
        op_types = ("Add",)

        def apply(self, node, site):
            site.constant(node.inputs[1])[:] = 0

    def drop_outputs(model):
        model.graph.outputs.clear()

    model = make_model([node("Add", "x w", name="sum")], {"x": X}, {"w": X})
    with pytest.raises(sardonyx.Fail, match=r"'sum'.*Meddler.*read-only"):
        load(model, Meddler())
    with pytest.raises(sardonyx.Fail, match="drop_outputs changed"):
        load(model, drop_outputs)
    with pytest.raises(TypeError, match="instance"):
        load(model, Meddler)
    with pytest.raises(ValueError, match="no operator type"):
        RuleBasedTransformer([Spy()])


def test_a_saved_model_keeps_its_ports_and_metadata(tmp_path):
    nodes = [node("Add", "x w", "s"), node("Identity", "s", "i")]
    nodes.append(node("ZipMap", "i", domain="ai.onnx.ml", classlabels_strings=list("abc")))
    model = make_model(nodes, {"x": X, "w": X[0]}, {"w": X[0]}, domains={"ai.onnx.ml": 1})
    maps = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(maps))
    batch = model.graph.input[0].type.tensor_type.shape.dim[0]
    batch.dim_param, batch.denotation, model.graph.input[0].doc_string = "batch", "DATA_BATCH", "rows"
    model.producer_name, model.model_version, model.doc_string = "me", 3, "about"
    helper.set_model_props(model, {"key": "value"})
    load(model, optimized_model_filepath=tmp_path / "saved.onnx")
    for saved in onnx.load(tmp_path / "saved.onnx"), sardonyx.optimize(model):
        onnx.checker.check_model(saved)
        assert (len(saved.graph.node), saved.graph.input, saved.graph.output) == (
            2,
            model.graph.input,
            model.graph.output,
        )
        for field in "producer_name", "model_version", "doc_string", "metadata_props":
            assert getattr(saved, field) == getattr(model, field)
        for feed in {"x": X}, {"x": X, "w": X[1]}:
            assert oracle(saved, feed) == oracle(model, feed)


def test_an_old_models_weights_are_folded_although_listed_as_inputs():
    model = make_model([node("Neg", "w", "n"), node("Sub", "x n")], {"x": X, "w": X}, {"w": X}, opset=8)
    model.ir_version = 3
    saved = sardonyx.optimize(model)
    assert (len(saved.graph.node), [port.name for port in saved.graph.input]) == (1, ["x"])
    np.testing.assert_array_equal(oracle(saved, {"x": X})[0], 2 * X)


def test_a_subgraph_does_not_capture_a_value_that_a_rewrite_brings_in():
    model = with_a_loop([node("Add", "x outer", "b")], [node("Identity", "x", "outer")], carried="x")
    saved = sardonyx.optimize(model)
    assert len(saved.graph.node) == 1
    np.testing.assert_array_equal(oracle(saved, {"x": X})[0], 3 * X)


def test_weights_can_be_saved_beside_the_model(rng, tmp_path):
    feed, w = {"x": normal(rng, 30, 20)}, normal(rng, 20, 30)
    model = make_model([node("Transpose", "w", "t"), node("Add", "x t")], feed, {"w": w})
    config = {"session.optimized_model_external_initializers_file_name": "weights"}
    for _ in range(2):
        load(model, optimized_model_filepath=tmp_path / "saved.onnx", config=config)
    assert (tmp_path / "weights").stat().st_size == w.nbytes
    again = sardonyx.optimize(tmp_path / "saved.onnx")
    for y in import_oracle().InferenceSession(tmp_path / "saved.onnx").run(None, feed)[0], oracle(again, feed)[0]:
        np.testing.assert_array_equal(y, feed["x"] + w.T)
