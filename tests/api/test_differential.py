"""The same calls, good and bad, on Sardonyx and on ONNX Runtime."""

import json
import queue
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import import_oracle, make_model, node

import sardonyx

onnxruntime = import_oracle()

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
W = np.array([1, 2, 3], np.float32)
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)


def typed_model(nodes, inputs, outputs, domains=None):
    ports = ([helper.make_value_info(name, kind) for name, kind in side.items()] for side in (inputs, outputs))
    model = make_model([], {}, domains=domains)
    model.graph.CopyFrom(helper.make_graph(nodes, "typed", *ports))
    return model


def two_outputs():
    """`y = x + w` and `z = -x`, with a free batch and `w` overridable."""
    model = make_model([node("Add", "x w"), node("Neg", "x", "z")], {"x": X, "w": W}, {"w": W}, outputs=())
    batch = model.graph.input[0].type.tensor_type.shape.dim[0]
    batch.dim_param, batch.denotation = "batch", "DATA_BATCH"
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 3]) for name in "yz")
    model.producer_name, model.domain, model.doc_string, model.model_version = "me", "org.test", "about", 7
    model.graph.doc_string = "the graph"
    helper.set_model_props(model, {"labels": "cat,dog"})
    return model


def options(rt, **values):
    result = rt.SessionOptions()
    for name, value in {"log_severity_level": 4, "intra_op_num_threads": 2, **values}.items():
        setattr(result, name, value)
    return result


def load(rt, model=None, settings=None, **keywords):
    return rt.InferenceSession((model or two_outputs()).SerializeToString(), settings or options(rt), **keywords)


def load_node(rt, *nodes, **keywords):
    return load(rt, make_model(list(nodes), {"x": X}, **keywords))


def configured(rt, method, *arguments):
    settings = options(rt)
    getattr(settings, method)(*arguments)
    return load(rt, settings=settings)


def written(name, data):
    Path(name).write_bytes(data)
    return Path(name)


def ports(items):
    return [(port.name, port.type, port.shape) for port in items]


def attributes(value, names):
    return {name: int(x) if hasattr(x := getattr(value, name), "value") else x for name in names.split()}


def run_options(rt, terminate=False, shrink=None):
    result = rt.RunOptions()
    result.terminate, result.log_severity_level = terminate, 4
    if shrink:
        result.add_run_config_entry("memory.enable_memory_arena_shrinkage", shrink)
    return result


def echo(rt, kind, value):
    return load(rt, typed_model([node("Identity", "x")], {"x": kind}, {"y": kind})).run(None, {"x": value})


def bound(rt, *steps):
    """Each step is a method's name and its arguments."""
    session = load(rt)
    binding = session.io_binding()
    for method, *arguments in steps:
        getattr(binding, method)(*arguments)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu(), [value.shape() for value in binding.get_outputs()]


def into_pointer(rt, shape=(2, 3), dtype=np.float32):
    target = np.zeros(shape, dtype)
    return bound(rt, FEED, ("bind_output", "y", "cpu", 0, dtype, shape, target.ctypes.data)), target


def value_facts(value):
    names = "shape data_type element_type device_name is_tensor has_value is_tensor_sequence tensor_size_in_bytes numpy"
    return [getattr(value, name)() for name in names.split()]


def updated(rt, data):
    value = rt.OrtValue.ortvalue_from_numpy(X.copy())
    value.update_inplace(data)
    return value.numpy()


def asynchronously(rt, feed):
    replies, session = queue.Queue(), load(rt)
    session.run_async(["z"], feed, lambda outputs, data, error: replies.put((outputs, data, bool(error))), "mine")
    return replies.get(timeout=60)


def profiled(rt):
    session = load(rt, settings=options(rt, enable_profiling=True, profile_file_prefix="trace"))
    session.run(None, {"x": X})
    path = session.end_profiling()
    nodes = [event for event in json.loads(Path(path).read_text()) if event["cat"] == "Node"]
    facts = {(event["args"]["op_name"], event["args"]["provider"], event["ph"], *sorted(event)) for event in nodes}
    return path.startswith("trace_"), sorted(facts), session.end_profiling()


def with_initializer(rt):
    value, settings = rt.OrtValue.ortvalue_from_numpy(replacement := W * 10), options(rt)
    settings.add_initializer("w", value)
    return load(rt, make_model([node("Add", "x w")], {"x": X}, {"w": W}), settings).run(None, {"x": X}), replacement


def subclassed(rt):
    class Wrapper(rt.InferenceSession):
        def __init__(self, path):
            super().__init__(path, providers=["CPUExecutionProvider"])
            self._run = self._inputs = self._model = self._runner = "the subclass's own"

    session = Wrapper(written("m.onnx", two_outputs().SerializeToString()))
    session.disable_fallback()
    session.set_providers(["CPUExecutionProvider"])
    return session._model_path, session._providers, session._provider_options, session.run(["y"], {"x": X})


def warned(rt, providers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return load(rt, providers=providers).get_providers(), [warning.category for warning in caught]


def zip_map(rt):
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, [])))
    nodes = [node("ZipMap", "x", domain="ai.onnx.ml", classlabels_int64s=[4, 5, 6])]
    session = load(rt, typed_model(nodes, {"x": FLOATS}, {"y": maps}, {"ai.onnx.ml": 1}))
    return ports(session.get_outputs()), session.run(None, {"x": X})


def map_input(rt):
    kind = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    nodes = [node("DictVectorizer", "x", domain="ai.onnx.ml", string_vocabulary=["a", "b"])]
    session = load(rt, typed_model(nodes, {"x": kind}, {"y": FLOATS}, {"ai.onnx.ml": 1}))
    return ports(session.get_inputs()), session.run(None, {"x": {"b": 2.0}})


FEED, OUTPUT = ("bind_cpu_input", "x", X), ("bind_output", "y")
CPU = "CPUExecutionProvider"
SESSION_OPTIONS = """intra_op_num_threads inter_op_num_threads execution_mode execution_order graph_optimization_level
    optimized_model_filepath enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse enable_profiling
    profile_file_prefix logid log_severity_level log_verbosity_level use_deterministic_compute"""
METADATA = "producer_name graph_name domain description graph_description version custom_metadata_map"

GOOD = {
    "all outputs": lambda rt: [load(rt).run(names, {"x": X}) for names in (None, [])],
    "chosen outputs": lambda rt: load(rt).run(("z", "y", "z"), {"x": X}),
    "keywords": lambda rt: load(rt).run(output_names=["y"], input_feed={"x": X}, run_options=run_options(rt)),
    "list": lambda rt: load(rt).run(None, {"x": [[1, 2, 3]]}),
    "strided": lambda rt: load(rt).run(None, {"x": np.asfortranarray(X)[::-1]}),
    "empty": lambda rt: load(rt).run(None, {"x": X[:0]}),
    "overriding": lambda rt: load(rt).run(None, {"x": X, "w": -W}),
    "value in a feed": lambda rt: load(rt).run(None, {"x": rt.OrtValue.ortvalue_from_numpy(X)}),
    "0-d": lambda rt: echo(rt, helper.make_tensor_type_proto(TensorProto.INT64, []), np.array(3)),
    "strings": lambda rt: echo(rt, helper.make_tensor_type_proto(TensorProto.STRING, [2]), np.array(["é", "bc"])),
    "list of strings": lambda rt: echo(rt, helper.make_tensor_type_proto(TensorProto.STRING, [2]), ["a", "bc"]),
    "sequence": lambda rt: echo(rt, helper.make_sequence_type_proto(FLOATS), [X, W]),
    "no optional": lambda rt: echo(rt, helper.make_optional_type_proto(FLOATS), None),
    "maps out": zip_map,
    "map in": map_input,
    "ports": lambda rt: [
        ports(side()) for s in [load(rt)] for side in (s.get_inputs, s.get_outputs, s.get_overridable_initializers)
    ],
    "metadata": lambda rt: attributes(load(rt).get_modelmeta(), METADATA),
    "no metadata": lambda rt: attributes(load_node(rt, node("Relu", "x")).get_modelmeta(), METADATA),
    "session defaults": lambda rt: attributes(rt.SessionOptions(), SESSION_OPTIONS),
    "run defaults": lambda rt: attributes(rt.RunOptions(), "terminate logid log_severity_level log_verbosity_level"),
    "options kept": lambda rt: attributes(load(rt).get_session_options(), "intra_op_num_threads log_severity_level"),
    "enumerations": lambda rt: [
        {name: int(member) for name, member in kind.__members__.items()}
        for kind in (rt.GraphOptimizationLevel, rt.ExecutionMode, rt.ExecutionOrder)
    ],
    "negative threads": lambda rt: load(rt, settings=options(rt, intra_op_num_threads=-1)).run(None, {"x": X}),
    "no arena": lambda rt: load(rt, settings=options(rt, enable_cpu_mem_arena=False)).run(["y"], {"x": X}),
    "any config key": lambda rt: (
        configured(rt, "add_session_config_entry", "a.b", "c").get_session_options().get_session_config_entry("a.b")
    ),
    "size by name": lambda rt: ports(configured(rt, "add_free_dimension_override_by_name", "batch", 2).get_inputs()),
    "size by denotation": lambda rt: ports(
        configured(rt, "add_free_dimension_override_by_denotation", "data_batch", 2).get_inputs()
    ),
    "initializer": with_initializer,
    "shrinking": lambda rt: load(rt).run(None, {"x": X}, run_options(rt, shrink="cpu:0")),
    "provider pairs": lambda rt: load(rt, providers=[(CPU, {"odd": 1})], unknown=1).get_provider_options(),
    "provider options": lambda rt: load(rt, providers=[CPU], provider_options=[{"odd": 1}]).get_provider_options(),
    "absent provider": lambda rt: warned(rt, ["CUDAExecutionProvider", CPU]),
    "process": lambda rt: (rt.get_device(), rt.get_available_providers()[-1], rt.get_all_providers()[-1]),
    "subclass": subclassed,
    "profile": profiled,
    "async": lambda rt: asynchronously(rt, {"x": X}),
    "async failure": lambda rt: asynchronously(rt, {"x": W}),
    "values": lambda rt: list(
        map(value_facts, load(rt).run_with_ort_values(["z"], {"x": rt.OrtValue.ortvalue_from_numpy(X)}))
    ),
    "value by shape": lambda rt: [
        value_facts(rt.OrtValue.ortvalue_from_shape_and_type([0, 2], kind)) for kind in (np.int64, TensorProto.FLOAT16)
    ],
    "value shares": lambda rt: rt.OrtValue.ortvalue_from_numpy(X).data_ptr() == X.ctypes.data,
    "value update": lambda rt: updated(rt, X + 1),
    "dlpack": lambda rt: np.from_dlpack(rt.OrtValue.from_dlpack(X.copy())),
    "binding": lambda rt: bound(rt, FEED, ("bind_output", "z"), OUTPUT, ("synchronize_inputs",)),
    "binding cleared": lambda rt: bound(rt, FEED, ("bind_output", "z"), ("clear_binding_outputs",), OUTPUT),
    "binding a pointer": lambda rt: bound(rt, ("bind_input", "x", "cpu", 0, np.float32, [1, 3], W.ctypes.data), OUTPUT),
    "binding nothing": lambda rt: bound(rt, ("bind_input", "x", "cpu", 0, TensorProto.FLOAT, [0, 3], 0), OUTPUT),
    "binding an output": into_pointer,
}

BAD = {
    "not a path": lambda rt: rt.InferenceSession(3),
    "a proto": lambda rt: rt.InferenceSession(two_outputs()),
    "not options": lambda rt: load(rt, settings="fast"),
    "missing file": lambda rt: rt.InferenceSession("missing.onnx"),
    "corrupt file": lambda rt: rt.InferenceSession(written("junk.onnx", b"junk, not a model")),
    "cut short": lambda rt: rt.InferenceSession(two_outputs().SerializeToString()[:80]),
    "a folder": lambda rt: rt.InferenceSession("."),
    "undefined value": lambda rt: load_node(rt, node("Relu", "q")),
    "no bytes": lambda rt: rt.InferenceSession(b""),
    "unknown operator": lambda rt: load_node(rt, node("Nope", "x")),
    "unknown domain": lambda rt: load_node(rt, node("Nope", "x", domain="mine"), domains={"mine": 1}),
    "unknown attribute": lambda rt: load_node(rt, node("Relu", "x", odd=1)),
    "mistyped attribute": lambda rt: load_node(rt, node("LeakyRelu", "x", alpha="big")),
    "missing attribute": lambda rt: load_node(rt, node("Concat", "x x")),
    "extra node input": lambda rt: load_node(rt, node("Relu", "x x")),
    "unwritable model": lambda rt: load(rt, settings=options(rt, optimized_model_filepath="no/such/folder.onnx")),
    "malformed provider": lambda rt: load(rt).set_providers([3]),
    "provider options differ": lambda rt: load(rt).set_providers([CPU], [{}, {}]),
    "unknown option": lambda rt: options(rt, fast=True),
    "mistyped option": lambda rt: options(rt, intra_op_num_threads="2"),
    "mistyped entry": lambda rt: options(rt).add_session_config_entry("a", 1),
    "empty key": lambda rt: options(rt).add_session_config_entry("", "1"),
    "absent entry": lambda rt: options(rt).get_session_config_entry("a"),
    "absent run entry": lambda rt: rt.RunOptions().get_run_config_entry("a"),
    "severity": lambda rt: rt.set_default_logger_severity(7),
    "missing input": lambda rt: load(rt).run(None, {}),
    "misnamed input": lambda rt: load(rt).run(None, {"q": X}),
    "extra input": lambda rt: load(rt).run(None, {"x": X, "q": X}),
    "unknown output": lambda rt: load(rt).run(["q"], {"x": X}),
    "output names as a string": lambda rt: load(rt).run("y", {"x": X}),
    "output by number": lambda rt: load(rt).run([0], {"x": X}),
    "feed as a list": lambda rt: load(rt).run(None, [X]),
    "not run options": lambda rt: load(rt).run(None, {"x": X}, 3),
    "type": lambda rt: load(rt).run(None, {"x": X.astype(np.float64)}),
    "rank": lambda rt: load(rt).run(None, {"x": W}),
    "shape": lambda rt: load(rt).run(None, {"x": X.T}),
    "overriding shape": lambda rt: load(rt).run(None, {"x": X, "w": W[:2]}),
    "overridden size": lambda rt: configured(rt, "add_free_dimension_override_by_name", "batch", 1).run(None, {"x": X}),
    "index": lambda rt: load(rt, make_model([node("Gather", "x i")], {"x": X, "i": np.array(0)})).run(
        None, {"x": X, "i": np.array(2)}
    ),
    "terminated": lambda rt: load(rt).run(None, {"x": X}, run_options(rt, terminate=True)),
    "shrinking elsewhere": lambda rt: load(rt).run(None, {"x": X}, run_options(rt, shrink="gpu:0")),
    "async missing input": lambda rt: asynchronously(rt, {}),
    "arrays for values": lambda rt: load(rt).run_with_ort_values(None, {"x": X}),
    "value on a device": lambda rt: rt.OrtValue.ortvalue_from_numpy(X, "cuda"),
    "value of strings": lambda rt: rt.OrtValue.ortvalue_from_numpy(np.array(["a"])),
    "value of negative size": lambda rt: rt.OrtValue.ortvalue_from_shape_and_type([-1], np.float32),
    "update of another size": lambda rt: updated(rt, W),
    "no bound output": lambda rt: bound(rt, FEED),
    "unknown bound output": lambda rt: bound(rt, FEED, ("bind_output", "q")),
    "unknown bound input": lambda rt: bound(rt, ("bind_cpu_input", "q", X), OUTPUT),
    "bound type": lambda rt: bound(rt, ("bind_cpu_input", "x", X.astype(np.float64)), OUTPUT),
    "bound list": lambda rt: bound(rt, ("bind_cpu_input", "x", X.tolist()), OUTPUT),
    "bound output's shape": lambda rt: into_pointer(rt, shape=(3, 3)),
    "bound output's type": lambda rt: into_pointer(rt, dtype=np.float64),
    "pointer without a shape": lambda rt: bound(rt, FEED, ("bind_output", "y", "cpu", 0, None, None, 64)),
    "another's binding": lambda rt: load(rt).run_with_iobinding(load(rt).io_binding()),
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return (type(value), *map(plain, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("name", GOOD)
def test_results_agree(name):
    assert plain(GOOD[name](sardonyx)) == plain(GOOD[name](onnxruntime))


@pytest.mark.parametrize("name", BAD)
def test_error_classes_agree(name):
    def failure(rt):
        with pytest.raises(Exception) as caught:
            BAD[name](rt)
        return caught.value

    ours, theirs = failure(sardonyx), failure(onnxruntime)
    assert type(ours).__name__ == type(theirs).__name__
    if str(theirs).startswith("[ONNXRuntimeError]"):
        assert str(ours).split(" : ")[:3] == str(theirs).split(" : ")[:3]


def test_keyword_names_agree():
    def keywords(function):
        code = function.__code__
        return code.co_varnames[code.co_posonlyargcount or 1 : code.co_argcount]

    for kind in "InferenceSession", "IOBinding":
        ours, theirs = getattr(sardonyx, kind), getattr(onnxruntime, kind)
        for name in ["__init__", *(name for name in vars(ours) if name[0] != "_" and hasattr(theirs, name))]:
            assert keywords(getattr(ours, name)) == keywords(getattr(theirs, name)), name
