"""What outlives what: a session its model's files, and no copy of the weights their model."""

import ctypes
import errno
import gc
import mmap
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, make_model, node, normal, session
from test_cache import cache, loads  # noqa: F401

import sardonyx
from sardonyx.cache import folder
from sardonyx.cache.model import wait_for_writes
from sardonyx.cli.main import main
from sardonyx.graph.files import read_image
from sardonyx.graph.load import load
from sardonyx.runtime.system import mapping, pages

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

TABLE, W = normal(np.random.default_rng(0), 1000, 64), normal(np.random.default_rng(1), 64, 300)
ROWS = np.array([3, 999, 0, 500])
LAYOUTS = "inline", "external", "hub"


@pytest.fixture(autouse=True)
def spill_small_models(monkeypatch):
    monkeypatch.setattr(mapping, "_WORTH_SPILLING", 1 << 16)


def save(place, layout="inline", sign=1):
    """A table that is used unchanged, and weights that are packed. Each `axes` needs a variant of its own."""
    nodes = [node("Gather", "table i", "x"), node("MatMul", "x w", "p"), node("ReduceSum", "p axes", keepdims=0)]
    model = make_model(
        nodes, {"i": ROWS, "axes": np.array([0])}, {"table": sign * TABLE, "w": W if sign > 0 else 2 * W}
    )
    path = place / ("snapshots/0123/model.onnx" if layout == "hub" else "model.onnx")
    path.parent.mkdir(parents=True)
    onnx.save(model, path, save_as_external_data=layout != "inline", location="data")
    if layout == "hub":
        (place / "blobs").mkdir()
        for file in list(path.parent.iterdir()):
            file.symlink_to(file.rename(place / "blobs" / file.name))
    return path


def check(made, axis=0):
    assert_close(made.run(None, {"i": ROWS, "axes": np.array([axis])})[0], (TABLE[ROWS] @ W).sum(axis), 1e-4)
    return made.wait_for_cache()


def holds(cache, array):
    """Any packing keeps each number's four bytes together."""
    stored = b"".join(file.read_bytes() for file in cache.glob("*/*"))
    return all(value.tobytes() in stored for value in array.flat[:: array.size // 8])


CHANGES = {
    "overwritten": lambda file, new: file.write_bytes(new.read_bytes()),
    "truncated": lambda file, _: os.truncate(file, 0),
    "renamed over": lambda file, new: new.replace(file),
    "deleted": lambda file, _: file.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sessions_outlive_their_files(tmp_path, cache, monkeypatch, layout, change):
    """Compiled, from the cache and without it; each before its first run and after; and then a new variant."""
    path, other = save(tmp_path / "old", layout), save(tmp_path / "new", layout, -1)
    sessions = []
    for enabled in "110":
        monkeypatch.setenv("SARDONYX_CACHE", enabled)
        sessions += sardonyx.InferenceSession(path), sardonyx.InferenceSession(path)
        check(sessions[-1])
    for file in list(path.parent.iterdir()):
        CHANGES[change](file.resolve(), other.with_name(file.name).resolve())
    CliRunner().invoke(main, ["cache"])
    for made in sessions:
        check(made)
        check(made, 1)
    assert not folder.entries(cache)


@pytest.mark.parametrize("cached", [False, True])
def test_a_branch_is_compiled_from_the_weights_that_were_loaded(tmp_path, cached):
    def branch(name, weights):
        nodes, ports = [node("MatMul", f"x {name}", f"{name}y")], [onnx.ValueInfoProto(name=f"{name}y")]
        return helper.make_graph(nodes, name, [], ports, [numpy_helper.from_array(weights, name)])

    path, feed = tmp_path / "model.onnx", {"x": TABLE[:2], "c": np.array(True)}
    onnx.save(make_model([node("If", "c", then_branch=branch("a", W), else_branch=branch("b", -W))], feed), path)
    for _ in range(1 + cached):
        made = sardonyx.InferenceSession(path)
        assert_close(made.run(None, feed)[0], TABLE[:2] @ W)
    made.wait_for_cache()
    path.write_bytes(b"")
    assert_close(made.run(None, feed | {"c": np.array(False)})[0], TABLE[:2] @ -W)


def test_an_initialiser_is_overridden_after_the_file_has_gone(tmp_path, loads):
    x, path = TABLE[:2], tmp_path / "model.onnx"
    model = make_model([node("MatMul", "x w", "p"), node("Add", "p b")], {"x": x, "b": W[0]}, {"w": W, "b": W[0]})
    onnx.save(model, path)
    sessions = [sardonyx.InferenceSession(path) for _ in range(2)]
    assert len(loads) == 1
    path.unlink()
    for made in sessions:
        assert_close(made.run(None, {"x": x, "b": W[1]})[0], x @ W + W[1])


def test_a_damaged_copy_of_the_model_is_not_replaced_by_another_model(tmp_path, cache):
    path = save(tmp_path / "old")
    check(sardonyx.InferenceSession(path))
    first, second = sardonyx.InferenceSession(path), sardonyx.InferenceSession(path)
    [copy] = (file for file in cache.glob("*/*.arrays") if W.tobytes() in file.read_bytes())
    with copy.open("r+b") as file:
        file.write(b"damage")
    check(first, 1)
    shutil.copy(save(tmp_path / "new", sign=-1), path)
    with pytest.raises(sardonyx.Fail, match="has changed since"):
        check(second, 1)
    check(second)


def test_a_forked_child_compiles_after_the_files_have_gone(tmp_path):
    made = sardonyx.InferenceSession(save(tmp_path / "model", "external"))
    check(made)
    shutil.rmtree(tmp_path / "model")
    if not (child := os.fork()):
        try:
            check(made, 1)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check(made, 1)


@pytest.mark.parametrize("enabled", "01")
@pytest.mark.parametrize("name", ["model.onnx", "data"])
def test_a_pickled_session_never_becomes_another_model(tmp_path, monkeypatch, enabled, name):
    monkeypatch.setenv("SARDONYX_CACHE", enabled)
    path, other = save(tmp_path / "old", "external"), save(tmp_path / "new", "external", -1)
    early, late = sardonyx.InferenceSession(path), sardonyx.InferenceSession(path)
    pickled = pickle.dumps(early)
    check(pickle.loads(pickled))
    path.with_name(name).write_bytes(other.with_name(name).read_bytes() + b"\x32\x01!")  # a model's doc_string
    for copy in lambda: pickle.loads(pickled), lambda: pickle.loads(pickle.dumps(late)):
        with pytest.raises(sardonyx.Fail, match="has changed since"):
            copy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sessions_hold_no_descriptor_and_leave_no_file(tmp_path, layout):
    path = save(tmp_path / "model", layout)
    gc.collect()
    before, files, sessions = len(list(Path("/proc/self/fd").iterdir())), set((tmp_path / "model").rglob("*")), []
    for axis in 0, 0, 1:
        sessions.append(sardonyx.InferenceSession(path))
        assert check(sessions[-1], axis) == ""
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
    assert set((tmp_path / "model").rglob("*")) == files


def test_weights_stay_in_memory_where_no_disk_takes_them(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", 0)
    path = save(tmp_path / "model", "external")
    assert not any(map(mapping.mapping_of, read_image(path).blocks))
    made = sardonyx.InferenceSession(path)
    path.with_name("data").write_bytes(b"")
    check(made)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("layout", "name"), [("inline", "model.onnx"), ("external", "data"), ("hub", "data")])
def test_the_next_use_of_the_cache_removes_a_lost_models_weights(tmp_path, cache, layout, name, change):
    path, other = save(tmp_path / "old", layout), save(tmp_path / "new", layout, -1)
    check(sardonyx.InferenceSession(path))
    assert holds(cache, W) and not holds(cache, TABLE)
    CHANGES[change](path.with_name(name).resolve(), other.with_name(name).resolve())
    onnx.save(make_model([node("Neg", "x")], {"x": W}), tmp_path / "unrelated.onnx")
    sardonyx.InferenceSession(tmp_path / "unrelated.onnx")
    wait_for_writes()
    assert not holds(cache, W)


def test_an_entry_follows_a_model_that_is_moved_but_not_a_passing_copy(tmp_path, loads):
    check(sardonyx.InferenceSession(save(tmp_path / "old", "external")))
    (tmp_path / "old").rename(tmp_path / "new")
    shutil.copytree(tmp_path / "new", tmp_path / "copy")
    for name in "new", "copy":
        check(sardonyx.InferenceSession(tmp_path / name / "model.onnx"))
    shutil.rmtree(tmp_path / "copy")
    CliRunner().invoke(main, ["cache"])
    check(sardonyx.InferenceSession(tmp_path / "new/model.onnx"))
    assert len(loads) == 1


def test_a_model_that_has_gone_by_exit_leaves_nothing(tmp_path, cache):
    program = """if True:
        import os, sys, numpy, sardonyx, sardonyx.cache.lifetime
        sardonyx.cache.lifetime.SYSTEM_TEMPORARY = ()
        made = sardonyx.InferenceSession(sys.argv[1])
        made.run(None, {"i": numpy.arange(4), "axes": numpy.array([0])})
        assert made.wait_for_cache() == ""
        os.unlink(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", program, save(tmp_path / "model")], check=True)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("linked", [False, True])
def test_a_temporary_model_leaves_no_weights(tmp_path, cache, linked):
    path = save(Path(tempfile.gettempdir(), "model"))
    (tmp_path / "link.onnx").symlink_to(path)
    assert "temporary" in check(sardonyx.InferenceSession(tmp_path / "link.onnx" if linked else path))
    assert not holds(cache, W)


def test_a_model_in_memory_never_reaches_a_disk(tmp_path, cache):
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"model", 0), "wb") as file:
        path = f"/proc/self/fd/{file.fileno()}"
        file.write(save(tmp_path / "model").read_bytes())
        file.flush()
        assert not any(map(mapping.mapping_of, read_image(path).blocks))
        made = sardonyx.InferenceSession(path)
    check(made)
    check(made, 1)
    assert not cache.exists()


@pytest.mark.parametrize(("place", "used_before"), [("temporary", False), (".", False), (".", True)])
def test_what_the_command_compiled_stays(tmp_path, loads, place, used_before):
    path = tmp_path / place / "model.onnx"
    onnx.save(make_model([node("MatMul", "x w")], {"x": TABLE[:2]}, {"w": W}), path)
    if used_before:
        sardonyx.InferenceSession(path)
    assert CliRunner().invoke(main, ["compile", str(path)]).exit_code == 0
    path.rename(tmp_path / "elsewhere.onnx")
    CliRunner().invoke(main, ["cache"])
    assert_close(sardonyx.InferenceSession(tmp_path / "elsewhere.onnx").run(None, {"x": TABLE[:2]})[0], TABLE[:2] @ W)
    assert len(loads) == 1


def table_model(kind):
    """One that gathers from a table, and the table as float32."""
    table = {"float16": np.float16(TABLE), "int8": np.int8(TABLE * 20)}.get(kind, TABLE)
    tensor, nodes = numpy_helper.from_array(table, "table"), [node("Gather", "table i", "g")]
    nodes.append(node("Cast", "g", to=TensorProto.FLOAT))
    if kind == "int8":
        nodes = [nodes[0], node("DequantizeLinear", "g one")]
    model = make_model(nodes, {"i": ROWS, "c": np.array(True)}, {"one": np.float32(1)}, free=[0])
    if kind == "float_data":
        tensor = helper.make_tensor("table", TensorProto.FLOAT, table.shape, table.ravel())
    if kind == "constant":
        model.graph.node.insert(0, node("Constant", "", "table", value=tensor))
    elif kind == "subgraph":
        then = helper.make_graph(nodes[:1], "then", [], [onnx.ValueInfoProto(name="g")], [tensor])
        otherwise = helper.make_graph([node("Neg", "one", "n")], "else", [], [onnx.ValueInfoProto(name="n")])
        del model.graph.node[:]
        model.graph.node.append(node("If", "c", then_branch=then, else_branch=otherwise))
    else:
        model.graph.initializer.append(tensor)
    return model, np.float32(table)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "float_data", "constant", "subgraph"])
def test_a_table_is_never_copied_into_the_cache(tmp_path, cache, loads, kind, external):
    (model, table), path = table_model(kind), tmp_path / "temporary/model.onnx"
    onnx.save(model, path, save_as_external_data=external, convert_attribute=True)
    for _ in range(2):
        made = sardonyx.InferenceSession(path)
        np.testing.assert_array_equal(made.run(None, {"i": ROWS, "c": np.array(True)})[0], table[ROWS])
        assert made.wait_for_cache() == ""
    assert len(loads) == 1
    assert sum(usage.size for usage in folder.entries(cache)) < TABLE.size


def test_large_tensors_that_are_oddly_encoded_mean_what_protobuf_says():
    def field(number, data):
        size = len(data)
        return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data

    head = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=W.shape).SerializeToString()
    model, data = make_model([node("Neg", "w")], {}).SerializeToString(), W.tobytes()
    for tensor in (
        field(9, data) + head,
        head + field(9, (-W).tobytes()) + field(9, data),
        head + field(4, data[:8]) + field(4, data[8:]),
        head + field(4, (-W).tobytes()) + field(9, data),
        head + b"\x7b\x7c" + field(9, data),  # an unknown group
    ):
        weights = load(model + field(7, field(5, tensor))).model.graph.initializers["w"]
        np.testing.assert_array_equal(weights.const_value.numpy(), W)
    with pytest.raises(sardonyx.InvalidGraph, match="does not fit"):
        load(model + field(7, field(5, head + field(9, data[4:]))))
    with pytest.raises(sardonyx.InvalidProtobuf):
        load(model + field(7, field(5, head + field(9, data)))[:-1])


@pytest.mark.parametrize("name", ["model.onnx", "data"])
@pytest.mark.parametrize("method", ["stat", "open"])
def test_a_file_that_cannot_be_read_is_not_called_missing(tmp_path, monkeypatch, name, method):
    """Permissions would not stop root."""
    path = save(tmp_path / "model", "external")

    def refusing(original):
        def refuse(file, *rest, **named):
            if file.name == name:
                raise PermissionError(errno.EACCES, "Permission denied")
            return original(file, *rest, **named)

        return refuse

    for refused in {method, "open"}:
        monkeypatch.setattr(Path, refused, refusing(getattr(Path, refused)))
    with pytest.raises(sardonyx.Fail, match=f"{name}.*Permission denied"):
        sardonyx.InferenceSession(path)


def test_a_model_that_cannot_be_looked_at_keeps_its_entry(tmp_path, cache, monkeypatch):
    path, stat = save(tmp_path / "model"), Path.stat
    check(sardonyx.InferenceSession(path))

    def refuse(file, **named):
        if file == path:
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(file, **named)

    monkeypatch.setattr(Path, "stat", refuse)
    CliRunner().invoke(main, ["cache"])
    assert holds(cache, W)


def resident_bytes(array):
    """Of the pages that it lies on, by the system's own table."""
    with Path("/proc/self/pagemap").open("rb") as table:
        table.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        present = np.frombuffer(table.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64) >> 63
    return int(present.sum()) * mmap.PAGESIZE


@pytest.mark.parametrize("enabled", "01")
def test_original_and_folded_weights_leave_memory_once_packed(tmp_path, monkeypatch, rng, enabled):
    monkeypatch.setenv("SARDONYX_CACHE", enabled)
    copies, mapped, feed = [], mapping.mapped, {"x": normal(rng, 1, 256, 4, 4)}
    monkeypatch.setattr(mapping, "mapped", lambda file: copies.append(mapped(file)) or copies[-1])
    weights = {"w": normal(rng, 256, 256, 1, 1), "scale": normal(rng, 256, 1, 1)}
    model = make_model([node("Conv", "x w", "c"), node("Mul", "c scale")], feed, weights, free=[2])
    onnx.save(model, tmp_path / "model.onnx")
    made = sardonyx.InferenceSession(tmp_path / "model.onnx")
    made.run(None, feed)
    made.wait_for_cache()
    assert len(copies) > 1 and not any(map(resident_bytes, copies))


@pytest.mark.parametrize("order", "CF")
def test_computed_weights_keep_their_values_and_order_on_disk(tmp_path, order):
    array = np.array(normal(np.random.default_rng(0), 30, 50, 70), order=order).transpose(1, 2, 0)
    with mapping.stowing(mapping.Stowage(save(tmp_path / "model"), W)):
        copy, strided = mapping.stowed(array), array[1:, 1:]
        assert mapping.stowed(strided) is strided
    assert mapping.mapping_of(copy) and copy.strides == array.strides and mapping.stowed(array) is array
    np.testing.assert_array_equal(copy, array)


def test_segments_share_an_arena_and_what_passes_between_them(monkeypatch, rng):
    def counted(name):
        sizes, allocate = [], getattr(pages, name)
        monkeypatch.setattr(pages, name, lambda size: sizes.append(size) or allocate(size))
        return lambda: sum(size >= x.nbytes for size in sizes)

    nodes, x, arenas = [], normal(rng, 4096, 64), counted("allocate")
    for n in range(8):
        nodes += node("MatMul", f"x{n} w", f"a{n}"), node("Transpose", f"a{n}", f"b{n}")
        nodes += node("MatMul", f"w b{n}", f"c{n}"), node("ReduceMax", f"c{n}", f"d{n}")
        nodes += node("Unique", f"d{n}", f"u{n}"), node("Add", f"x{n} u{n}", f"x{n + 1}")
    made = session(make_model(nodes, {"x0": x}, {"w": np.eye(64, dtype=np.float32)}, outputs=["x8"]))
    made.run(None, {"x0": x})
    outputs = counted("allocate_exactly")
    for _ in range(3):
        made.run(None, {"x0": x})
    assert 0 < arenas() <= 2 and outputs() <= 2


def test_a_kept_output_takes_about_its_own_size(rng):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    feed = {"x": normal(rng, 128, 1024)}
    made = session(make_model([node("Relu", "x")], feed))
    before, kept = resident(), [made.run(None, feed)[0] for _ in range(100)]
    assert resident() - before < 1.5 * sum(y.nbytes for y in kept)
