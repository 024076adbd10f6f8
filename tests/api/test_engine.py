import contextlib
import copy

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import make_model, node

from sardonyx import Engine, EngineConfig, EngineError, EngineErrorCode, ExecutionMode, TensorData, TensorShape

ROW, GRID = np.zeros((1, 4), np.float32), np.zeros((2, 3), np.float32)


@contextlib.contextmanager
def failing(code):
    with pytest.raises(EngineError, match=code) as caught:
        yield
    assert caught.value.code is EngineErrorCode[code]


@pytest.fixture
def saved(tmp_path):
    def save(nodes, inputs, outputs="Y", **options):
        model = make_model(nodes, inputs, outputs=outputs.split(), **options)
        for output in model.graph.output:
            output.type.CopyFrom(model.graph.input[0].type)
        path = tmp_path / f"{nodes[-1].op_type}.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    return save


@pytest.fixture
def relu(saved):
    return saved([node("Relu", "X", "Y")], {"X": ROW})


@pytest.fixture
def add(saved):
    return saved([node("Add", "A B", "C")], {"A": GRID, "B": GRID}, "C")


def test_a_shape_counts_its_elements():
    counts = {(): 1, (7,): 7, (2, 3, 4): 24, (1, 3, 640, 640): 1228800, (5, 0, 2): 0, (-1, -1, 3): -1}
    assert {shape: TensorShape(shape).total_elements for shape in counts} == counts


def test_the_default_is_sequential_on_four_cpu_threads():
    assert vars(EngineConfig("model.onnx")) == {
        "model_path": "model.onnx",
        "intra_op_num_threads": 4,
        "inter_op_num_threads": 4,
        "enable_cuda": False,
        "enable_memory_pattern": True,
        "execution_mode": ExecutionMode.ORT_SEQUENTIAL,
    }


def assert_uninitialized(engine):
    assert (engine.is_initialized, engine.input_names, engine.output_names) == (False, [], [])
    for call in (
        lambda: engine.run_inference(ROW.ravel(), [1, 4], "X"),
        lambda: engine.run_inference_multi_input({}),
        lambda: engine.input_shape("X"),
        lambda: engine.output_shape("Y"),
    ):
        with failing("SESSION_NOT_INITIALIZED"):
            call()


def test_everything_fails_cleanly_before_initialization():
    assert_uninitialized(Engine())


@pytest.mark.parametrize("contents", [None, b"this is no protobuf"])
def test_a_failed_load_leaves_no_half_session(relu, tmp_path, contents):
    if contents:
        (tmp_path / "bad.onnx").write_bytes(contents)
    for engine in Engine(), Engine(relu):
        with failing("MODEL_LOAD_FAILED"):
            engine.initialize(EngineConfig(tmp_path / "bad.onnx"))
        assert_uninitialized(engine)


@pytest.mark.parametrize("change", [{"enable_cuda": True}, {"intra_op_num_threads": "many"}])
def test_a_configuration_that_cannot_be_met_is_an_error(relu, change):
    engine = Engine(relu)
    with failing("SESSION_CREATION_FAILED"):
        engine.initialize(EngineConfig(relu, **change))
    assert_uninitialized(engine)


def test_names_and_shapes(relu, saved):
    engine = Engine(relu)
    assert (engine.is_initialized, engine.input_names, engine.output_names) == (True, ["X"], ["Y"])
    assert engine.input_shape("X") == engine.output_shape("Y") == (1, 4)
    for call in lambda: engine.input_shape("Y"), lambda: engine.output_shape("missing"):
        with failing("OUTPUT_NOT_FOUND"):
            call()
    assert Engine(saved([node("Neg", "X", "Y")], {"X": ROW}, free=[0])).input_shape("X") == (-1, 4)


def test_runs_are_timed_and_leak_nothing(relu):
    engine = Engine(relu)
    first = engine.run_inference([-1, 0, 2.5, -3], TensorShape([1, 4]), "X")
    second = copy.copy(engine).run_inference(np.array([[-1, 5, -2, 0.5]]))
    assert [[y.tolist() for y in result.outputs] for result in (first, second)] == [
        [[[0, 0, 2.5, 0]]],
        [[[0, 5, 0, 0.5]]],
    ]
    assert first.outputs[0].dtype == np.float32
    assert first.inference_time_ms >= 0


@pytest.mark.parametrize(
    ("count", "shape", "name", "code"),
    [
        (3, [1, 4], "X", "INVALID_INPUT_SHAPE"),
        (4, [-1, 4], "X", "INVALID_INPUT_SHAPE"),
        (4, [-1, -4], "X", "INVALID_INPUT_SHAPE"),
        (4, [1, 4], "input", "INFERENCE_FAILED"),
        (4, [4, 1], "X", "INFERENCE_FAILED"),
        (4, [2, 2], "X", "INFERENCE_FAILED"),
    ],
)
def test_a_bad_input_leaves_the_engine_usable(relu, count, shape, name, code):
    engine = Engine(relu)
    with failing(code):
        engine.run_inference([1] * count, shape, name)
    assert engine.run_inference([1] * 4, [1, 4], "X").outputs[0].sum() == 4


def test_several_inputs(relu, add):
    engine, a = Engine(relu), TensorData([1, 2, 3, 4, 5, 6], [2, 3])
    engine.initialize(EngineConfig(add))
    assert (engine.input_names, engine.output_names) == (["A", "B"], ["C"])
    [c] = engine.run_inference_multi_input([("A", a), ("B", [[10, 20, 30], [-4, -5, -6]])]).outputs
    assert c.tolist() == [[11, 22, 33], [0, 0, 0]]
    with failing("INFERENCE_FAILED"):
        engine.run_inference_multi_input({"A": a})
    with failing("INVALID_INPUT_SHAPE"):
        engine.run_inference_multi_input({"A": a, "B": TensorData([1, 2, 3], [2, 3])})


def test_outputs_come_in_the_models_order(saved):
    engine = Engine(saved([node("Neg", "X", "N"), node("Relu", "X", "R")], {"X": ROW}, "R N"))
    r, n = engine.run_inference([-2, 1, 0, 3.5], [1, 4], "X").outputs
    assert (engine.output_names, r.tolist(), n.tolist()) == (["R", "N"], [[0, 1, 0, 3.5]], [[2, -1, 0, -3.5]])


@pytest.mark.parametrize("kind", [TensorProto.UINT8, TensorProto.INT64, TensorProto.BOOL, TensorProto.DOUBLE, None])
def test_other_outputs_than_float32_are_refused(tmp_path, kind):
    last = node("Cast", "X", "Y", to=kind) if kind else helper.make_node("SequenceConstruct", ["X"], ["Y"])
    (tmp_path / "m.onnx").write_bytes(make_model([last], {"X": ROW}, outputs=["Y"]).SerializeToString())
    with failing("INVALID_OUTPUT_TYPE"):
        Engine(tmp_path / "m.onnx").run_inference([0, 1, 2, 3], [1, 4], "X")


def test_parallel_mode_without_the_memory_pattern(relu):
    config = EngineConfig(relu, 1, 1, enable_memory_pattern=False, execution_mode=ExecutionMode.ORT_PARALLEL)
    assert Engine(config).run_inference([3, -3, 0.25, -0.25], [1, 4], "X").outputs[0].tolist() == [[3, 0, 0.25, 0]]
