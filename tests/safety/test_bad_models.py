"""Models that are damaged, inconsistent or past a limit, and the files that a model may read."""

import logging
import resource

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import make_model, node, run, session

import sardonyx
from sardonyx import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, RuntimeException
from sardonyx.errors import Error
from sardonyx.graph import load
from sardonyx.llvm import toolchain
from sardonyx.runtime.system import resources

X = {"x": np.arange(4, dtype=np.float32)}


def ones(*shape):
    return np.ones(shape, np.float32)


def with_weight(**fields):
    model = make_model([node("Add", "x w")], X)
    model.graph.initializer.add(name="w", **{"data_type": TensorProto.FLOAT, "dims": [4], **fields})
    return model


def test_every_truncation_is_refused():
    data = with_weight(raw_data=bytes(16)).SerializeToString()
    for length in range(len(data)):
        with pytest.raises((InvalidProtobuf, InvalidArgument, Fail)):
            sardonyx.InferenceSession(data[:length])


@pytest.mark.parametrize(
    ("nodes", "kind", "message"),
    [
        ([node("Add", "x y")], InvalidGraph, "cycle"),
        ([node("Add", "x b", "y"), node("Neg", "y", "b")], InvalidGraph, "cycle"),
        ([node("Neg", "x"), node("Abs", "x")], InvalidGraph, "'y'"),
        ([node("Neg", "absent")], InvalidArgument, "nothing produces"),
        ([node("Neg", "x", "z")], InvalidGraph, "nothing produces"),
    ],
)
def test_inconsistent_graphs(nodes, kind, message):
    with pytest.raises(kind, match=message):
        run(nodes, X)


@pytest.mark.parametrize(
    "fields",
    [
        {"raw_data": bytes(15)},
        {"raw_data": bytes(20)},
        {"float_data": [1, 2]},
        {"raw_data": bytes(16), "dims": [-1]},
        {"raw_data": b"", "dims": [2**32, 2**32]},
        {"raw_data": bytes(16), "data_type": 99},
        {"raw_data": bytes(16), "data_type": TensorProto.STRING},
        {"raw_data": bytes(1), "data_type": TensorProto.INT4, "dims": [2**34]},
        {"int32_data": [1], "data_type": TensorProto.UINT4, "dims": [4]},
    ],
)
def test_weights_that_disagree_with_their_header(fields):
    with pytest.raises(InvalidGraph):
        session(with_weight(**fields))


def test_an_impossible_opset():
    with pytest.raises(Fail, match="no opset"):
        run([node("Neg", "x")], X, opset=2**40)


def test_names_that_are_not_utf8():
    data = make_model([helper.make_node("Neg", ["x"], ["@@"], "@@"), node("Abs", "@@")], X).SerializeToString()
    data = data.replace(b"@@", b"\xb5\xff")
    np.testing.assert_array_equal(sardonyx.InferenceSession(data).run(None, X)[0], X["x"])
    with pytest.raises(InvalidGraph, match="not supported"):
        sardonyx.InferenceSession(data.replace(b"Neg", b"N\xffg"))


HOSTILE = '"\n}\ndefine void @unnamed() {\n\x1b[2J[ONNXRuntimeError] {0} %s'


def test_names_stay_out_of_generated_code(monkeypatch):
    texts, parse = [], toolchain.llvm.parse_assembly
    monkeypatch.setattr(toolchain.llvm, "parse_assembly", lambda text, *rest: texts.append(text) or parse(text, *rest))
    feed = {HOSTILE: ones(1237), "i": np.array([3] * 11)}
    nodes = [helper.make_node("Gather", [HOSTILE, "i"], [HOSTILE * 2], HOSTILE)]
    model = session(make_model(nodes, feed, outputs=[HOSTILE * 2], free=(1,)))
    assert model.run(None, feed)[0].tolist() == [1] * 11
    assert texts and not any("ONNXRuntimeError" in text for text in texts)
    with pytest.raises(InvalidArgument, match="out of range") as caught:
        model.run(None, feed | {"i": feed["i"] * 1000})
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    "bad",
    [
        helper.make_node(HOSTILE, ["x"], ["y"]),
        helper.make_node("Neg", ["x"], ["y"], domain=HOSTILE),
        helper.make_node("Neg", [HOSTILE], ["y"], HOSTILE),
        helper.make_node("Neg", ["x"], ["y"], **{HOSTILE: 1}),
        helper.make_node("Gelu", ["x"], ["y"], approximate=HOSTILE),
        helper.make_node("Einsum", ["x"], ["y"], equation=HOSTILE),
        helper.make_node("Split", ["x"], ["y", HOSTILE, HOSTILE], HOSTILE),
    ],
)
def test_names_cannot_forge_a_line_of_a_log(bad, caplog):
    with caplog.at_level(logging.WARNING), pytest.raises(Error) as caught:
        run([bad], X)
    assert all(text.isprintable() for text in (str(caught.value), *caplog.messages))


def calling(levels, body):
    """A model whose function `f{n}` has the nodes `body(name of the next)`. The last is a Neg."""
    model = make_model([helper.make_node("f0", ["x"], ["y"], domain="own")], X, domains={"own": 1})
    for level in range(levels + 1):
        nodes = body(f"f{level + 1}") if level < levels else [node("Neg", "x")]
        model.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], nodes, model.opset_import))
    return model


def call(name, source="x", result="y"):
    return helper.make_node(name, [source], [result], domain="own")


def branching(inner):
    then, otherwise = (
        helper.make_graph([part], "side", [], [onnx.ValueInfoProto(name="z")])
        for part in (inner, node("Abs", "x", "z"))
    )
    condition = helper.make_tensor("", TensorProto.BOOL, [], [True])
    return [node("Constant", "", "c", value=condition), node("If", "c", then_branch=then, else_branch=otherwise)]


@pytest.mark.parametrize(
    ("levels", "body", "message"),
    [
        (1, lambda _: [call("f0")], "calls itself"),
        (200, lambda name: [call(name)], "nested 100 deep"),
        (60, lambda name: [call(name, "x", "t"), call(name, "t")], "nodes that functions expand to"),
        (15, lambda f: [call(f, "x", "t"), call(f, "t"), node("Constant", "", "c", value_string="a" * 10**5)], "bytes"),
        (31, lambda name: branching(call(name, "x", "z")), "nesting of subgraphs"),
    ],
)
def test_functions_past_a_limit(levels, body, message):
    with pytest.raises(InvalidGraph, match=message):
        session(calling(levels, body))


def test_nesting_up_to_the_limit_runs():
    model = calling(30, lambda name: branching(call(name, "x", "z")))
    np.testing.assert_array_equal(session(model).run(None, X)[0], -X["x"])


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(load, "MAX_NODES", 3)
    with pytest.raises(InvalidGraph, match="number of nodes"):
        run(branching(node("Neg", "x", "z")), X)


def test_a_sparse_tensor_that_would_be_huge():
    model = make_model([node("Add", "x w")], X)
    values, places = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("", TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2**20, 2**12]))
    with pytest.raises(InvalidGraph, match="past the limit"):
        session(model)


IMAGE = ones(1, 2, 2, 2)


@pytest.mark.parametrize(
    ("operator", "x", "weight"),
    [
        (node("Reshape", "x w"), ones(1), [1] * 33),
        (node("Expand", "x w"), ones(1), [2**32, 2**32]),
        (node("Tile", "x w"), ones(4), [2**62]),
        (node("Pad", "x w"), ones(4), [2**63 - 1, 2**63 - 1]),
        (node("MaxPool", "x", kernel_shape=[2**20] * 2, auto_pad="SAME_UPPER"), IMAGE, 0),
        (node("Conv", "x w", dilations=[2**62, 1], auto_pad="SAME_UPPER"), IMAGE, ones(2, 2, 3, 3)),
        (node("ConvTranspose", "x w", strides=[2**30, 1]), IMAGE, ones(2, 2, 3, 3)),
        (node("ConvTranspose", "x w", strides=[100, 100], dilations=[3, 3]), IMAGE, ones(2, 1, 110, 110)),
        (node("GridSample", "x w", mode="cubic"), ones(1, 1, *[2] * 8), ones(*[1] * 9, 8)),
        (node("LRN", "x", size=2**63 - 1), IMAGE, 0),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_operators_past_a_limit(operator, x, weight):
    with pytest.raises(InvalidArgument, match="past the limit"):
        run([operator], {"x": x}, {"w": weight})


def test_a_split_into_more_parts_than_outputs():
    with pytest.raises(InvalidArgument, match="num_outputs"):
        run([node("Split", "x", num_outputs=2**31)], X)


@pytest.mark.parametrize("sizes", [[2**32, 2**32, 4], [2**40, 2**24, 2], [2**62, 4, 2], [2**63 - 1, 2, 2], [-3, 2, 2]])
def test_sizes_that_overflow_in_a_program_made_for_small_ones(sizes, guard_pages):
    feed = {"x": ones(1), "n": np.array([2, 3, 4])}
    model = session(make_model([node("Expand", "x n")], feed))
    model.run(None, feed)
    with pytest.raises(InvalidArgument):
        model.run(None, feed | {"n": np.array(sizes)})
    assert model.run(None, feed)[0].shape == (2, 3, 4)


@pytest.mark.parametrize(
    "operator",
    [
        node("HannWindow", "n"),
        node("DFT", "x n"),
        node("MelWeightMatrix", "n n n f f"),
        node("RandomNormal", "", shape=[2**27]),
        node("Multinomial", "m", sample_size=2**27),
    ],
    ids=lambda operator: operator.op_type,
)
def test_operators_in_numpy_ask_before_they_allocate(operator, monkeypatch):
    monkeypatch.setattr(resources, "_free_memory", lambda: 100 << 20)
    with pytest.raises(RuntimeException, match="are available"):
        run([operator], {"x": ones(1, 4, 1)}, {"n": 2**27, "f": np.float32(1), "m": ones(1, 2)})


def external(path, model=None, **entries):
    model = model or with_weight()
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        model.graph.initializer[0].external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("entries", "kind", "message"),
    [
        *(({"location": place}, Fail, "outside") for place in ("../other", "sub/../../other", "..\\other", "a\0b")),
        *(({"location": place}, Fail, "outside") for place in ("ABSOLUTE", "C:\\data", "link", "up/other")),
        *(({"location": place}, NoSuchFile, "not exist") for place in ("", "sub", "absent", "loop")),
        *(({"location": "data", "offset": offset}, Fail, "offset") for offset in (-4, 4, 2**70, "four")),
        ({"location": "data", "length": 12}, Fail, "length"),
        ({"location": "x" * 5000}, Fail, "cannot be read"),
    ],
)
def test_external_data_that_is_refused(tmp_path, monkeypatch, entries, kind, message):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    for file in tmp_path / "other", folder / "data":
        file.write_bytes(bytes(16))
    for name, target in {"link": "../other", "up": "..", "loop": "loop"}.items():
        (folder / name).symlink_to(target)
    location = entries["location"].replace("ABSOLUTE", str(folder / "data"))
    external(folder / "model.onnx", **entries | {"location": location})
    monkeypatch.chdir(folder)
    for path in folder / "model.onnx", "model.onnx":
        with pytest.raises(kind, match=message):
            sardonyx.InferenceSession(path)


def test_a_hugging_face_cache(tmp_path):
    blobs, folder = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0123/onnx"
    external(blobs / "aa", location="model.onnx_data", offset=4)
    (blobs / "bb").write_bytes(bytes(4) + X["x"].tobytes())
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/aa")
    (folder / "model.onnx_data").symlink_to("../../../blobs/bb")
    np.testing.assert_array_equal(sardonyx.InferenceSession(folder / "model.onnx").run(None, X)[0], 2 * X["x"])
    (blobs / "bb").rename(tmp_path / "elsewhere")
    (blobs / "bb").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(Fail, match="outside"):
        sardonyx.InferenceSession(folder / "model.onnx")


def test_a_table_of_five_gigabytes_never_fills_memory(tmp_path):
    """The file is a hole, but for its last row."""
    rows, feed = 5 << 26, {"i": np.array([0, -1])}
    with (tmp_path / "data").open("wb") as file:
        file.seek(16 * (rows - 1))
        file.write(X["x"].tobytes())
    model = make_model([node("Gather", "w i")], feed)
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[rows, 4])
    path = external(tmp_path / "model.onnx", model, location="data")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert sardonyx.InferenceSession(path).run(None, feed)[0].tolist() == [[0, 0, 0, 0], [0, 1, 2, 3]]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB
