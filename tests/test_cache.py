"""The compile cache. A session that is served by it loads no model, so `loads` tells hits from misses."""

import errno
import gc
import importlib.util
import itertools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper
from support import assert_close, make_model, node, normal

import sardonyx
from sardonyx.cache import encoding, entry, folder, identity, lifetime
from sardonyx.cache import model as cached_model
from sardonyx.cache.model import wait_for_writes
from sardonyx.cli.main import main
from sardonyx.processors import target as targets
from sardonyx.runtime.system import pages
from sardonyx.runtime.system.library import Library
from sardonyx.session import prepared

X = np.arange(8 * 64, dtype=np.float32).reshape(8, 64) / 100
W = normal(np.random.default_rng(0), 64, 300)

PROGRAM = """
import sys, numpy, sardonyx, sardonyx.cache.lifetime
sardonyx.cache.lifetime.is_temporary = lambda _: False
sardonyx.alias_onnxruntime()
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
[y] = session.run(None, {"x": numpy.ones((8, 64), "float32")})
session.get_modelmeta(), session.get_inputs()
print(y.tobytes().hex(), *sys.modules.keys() & {"onnx", "onnx_ir", "sardonyx.ops", "sardonyx.plan"})
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SARDONYX_CACHE", "1")
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path / "cache"))
    # The tests' models would all be temporary, so only those in one folder are.
    monkeypatch.setattr(lifetime, "SYSTEM_TEMPORARY", ())
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    for name in "TMPDIR", "TEMP", "TMP":
        monkeypatch.delenv(name, raising=False)
    yield tmp_path / "cache"
    wait_for_writes()


@pytest.fixture
def loads(monkeypatch):
    calls, open_model = [], prepared.open_model
    monkeypatch.setattr(prepared, "open_model", lambda *given: calls.append(1) or open_model(*given))
    return calls


@pytest.fixture
def path(tmp_path):
    return save_product(tmp_path / "model.onnx")


def save_product(path, weights=W, free=(), external=False):
    path.parent.mkdir(exist_ok=True)
    path.with_name("weights").unlink(missing_ok=True)
    model = make_model([node("MatMul", "x w")], {"x": X}, {"w": weights}, free=free)
    onnx.save(model, path, save_as_external_data=external, location="weights")
    return path


def save_guarded(path, **saving):
    """Each `axes` that is fed needs a variant of its own."""
    nodes = [node("MatMul", "x w", "p"), node("ReduceSum", "p axes", keepdims=0)]
    onnx.save(make_model(nodes, {"x": X, "axes": np.array([0])}, {"w": W}), path, **saving)


def summed(session, axis):
    [y] = session.run(None, {"x": X, "axes": np.array([axis])})
    wait_for_writes()
    assert_close(y, (X @ W).sum(axis), 1e-4)


def result(source, options=None, x=X):
    [y] = sardonyx.InferenceSession(source, options).run(None, {"x": x})
    wait_for_writes()
    return y


def start(path, before=""):
    return subprocess.Popen([sys.executable, "-c", before + PROGRAM, path], stdout=subprocess.PIPE, text=True)


def test_racing_processes_leave_an_entry_that_needs_no_onnx(path):
    racers = [start(path).communicate for _ in range(2)]
    first, second = (finish()[0].split() for finish in racers)
    assert first[0] == second[0]
    assert start(path).communicate()[0].split() == first[:1]


def test_a_kill_in_mid_write_costs_only_a_compile(path, cache, loads):
    dying = "import os, pathlib\n"
    dying += "pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), 9) if b.name == 'index' else a.rename(b)\n"
    with start(path, dying) as process:
        process.communicate()
    assert process.returncode == -signal.SIGKILL
    [left] = cache.glob("*/*.arrays")
    for _ in range(2):
        assert_close(result(path), X @ W)
    assert len(loads) == 1
    assert not left.exists()


def test_a_hit_gives_the_same_bits_and_ports_under_any_name(path, cache, loads):
    cold = sardonyx.InferenceSession(path)
    warm = sardonyx.InferenceSession(shutil.copy(path, path.with_name("copy.onnx")), sardonyx.SessionOptions(1))
    assert len(loads) == 1
    np.testing.assert_array_equal(warm.run(None, {"x": X})[0], cold.run(None, {"x": X})[0])
    for question in "get_inputs", "get_outputs", "get_modelmeta":
        assert getattr(warm, question)() == getattr(cold, question)()
    assert not [file for file in (cache, *cache.rglob("*")) if file.stat().st_mode & 0o077]


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_of_the_same_size_and_time_are_noticed(path, loads, external):
    for weights in W, -W, W, -W:
        save_product(path, weights, external=external)
        for file in [path, path.with_name("weights")][: 1 + external]:
            os.utime(file, (0, 0))
        assert_close(result(path), X @ weights)
    assert len(loads) == 2


def test_a_hit_does_not_excuse_a_link_out_of_the_folder(tmp_path):
    path = save_product(tmp_path / "inner/model.onnx", external=True)
    result(path)
    path.with_name("weights").symlink_to(path.with_name("weights").rename(tmp_path / "outside"))
    with pytest.raises(sardonyx.Fail, match="outside the model's folder"):
        result(path)


def test_a_model_that_changes_while_it_is_compiled_is_not_stored(path, cache, monkeypatch):
    open_model = prepared.open_model
    monkeypatch.setattr(prepared, "open_model", lambda _, custom: open_model(save_product(path, -W), custom))
    result(path)
    assert not folder.entries(cache)


def test_options_target_and_software_are_in_the_key(path, loads, monkeypatch):
    result(path)
    result(path, sardonyx.SessionOptions(graph_optimization_level=0))
    result(path, sardonyx.SessionOptions(execution_mode=1))
    result(path, sardonyx.SessionOptions(sizes_by_name={"n": 2}))
    other = targets.replace(targets.current_target(), l2_bytes=123 << 10)
    monkeypatch.setattr(targets, "current_target", lambda: other)
    result(path)
    monkeypatch.setattr(cached_model, "_SOFTWARE", "another release")
    result(path)
    assert len(loads) == 6


def test_the_software_digest_follows_sources_and_llvm(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_PACKAGE", tmp_path)
    digests = set()
    for text in "a = 1", "a = 2":
        (tmp_path / "module.py").write_text(text)
        digests.add(identity.software_digest())
    monkeypatch.setattr(identity.llvm, "llvm_version_info", (1, 0, 0))
    assert len(digests | {identity.software_digest()}) == 3


def test_only_the_libraries_own_versions_are_in_the_software_digest(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("onnx", tmp_path / "onnx/__init__.py")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: spec)
    digests = [identity.software_digest()]
    for name in "onnxscript-1.0", "onnx_graphsurgeon-1.0", "numpydoc-1.0", "onnx-1.0", "onnx_weekly-1.0":
        (tmp_path / f"{name}.dist-info").mkdir()
        digests.append(identity.software_digest())
    assert [a != b for a, b in itertools.pairwise(digests)] == [False, False, False, True, True]


def test_users_rules_need_a_key(path, cache, loads):
    options = sardonyx.SessionOptions(transformers=[lambda model: None])
    result(path, options)
    assert not cache.exists()
    for key in "one", "one", "two":
        options.add_session_config_entry("sardonyx.cache_key", key)
        assert_close(result(path, options), X @ W)
    assert len(loads) == 3


def test_weights_from_memory_never_reach_the_disk(path, cache):
    result(path.read_bytes())
    assert_close(result(path, sardonyx.SessionOptions(initializers={"w": -W})), X @ -W)
    assert not cache.exists()


def test_it_can_be_turned_off(path, cache, monkeypatch):
    monkeypatch.setenv("SARDONYX_CACHE", "0")
    result(path)
    assert not cache.exists()
    monkeypatch.setenv("SARDONYX_CACHE", "never")
    with pytest.raises(sardonyx.InvalidArgument, match="SARDONYX_CACHE"):
        result(path)


def test_later_variants_join_the_entry_and_share_its_weights(path, cache, loads):
    save_guarded(path)
    summed(sardonyx.InferenceSession(path), 0)
    [before] = folder.entries(cache)
    session = sardonyx.InferenceSession(path)
    path.rename(path.with_name("away"))
    summed(session, 1)
    path.with_name("away").rename(path)
    summed(sardonyx.InferenceSession(path), 1)
    count, session = len(loads), sardonyx.InferenceSession(path)
    for axis in 0, 1, 0:
        summed(session, axis)
    assert len(loads) == count == 3
    assert folder.entries(cache)[0].size < before.size + W.nbytes


def test_a_program_serves_sizes_near_those_that_it_was_compiled_for(path, loads):
    save_product(path, free=[0])
    for rows, expected in (8, 1), (13, 1), (800, 2), (900, 2), (7, 2):
        x = np.resize(X, (rows, 64))
        assert_close(result(path, x=x), x @ W)
        assert len(loads) == expected


def test_host_calls_and_seeded_streams_are_stored(path, loads):
    nodes = [node("RandomUniformLike", "x", "r", seed=3.0), node("Cast", "r", to=onnx.TensorProto.STRING)]
    onnx.save(make_model(nodes, {"x": X}), path)
    assert result(path).tolist() == result(path).tolist()
    assert len(loads) == 1


def test_a_hit_has_the_inferred_outputs_and_one_stream_for_all_variants(path, loads):
    nodes = [node("RandomUniformLike", "x", "r", seed=3.0), node("Add", "r b")]
    onnx.save(make_model(nodes, {"x": X, "b": X}, free=[0]), path)

    def facts():
        session = sardonyx.InferenceSession(path)
        draws = [session.run(None, {"x": X, "b": 0 * X[:rows]})[0].tobytes() for rows in (8, 1, 8, 1)]
        session.wait_for_cache()
        return session.get_outputs()[0].type, session.get_outputs()[0].shape, draws

    kind, shape, draws = facts()
    assert (kind, shape, len(set(draws))) == ("tensor(float)", [None, 64], 4)
    loads.clear()
    assert facts() == (kind, shape, draws)
    assert not loads


def save_branches_in_a_loop(path):
    """Twice over: negate x if it has a positive element, else take its exponential."""

    def graph(nodes, inputs, outputs):
        ports = ([onnx.ValueInfoProto(name=name) for name in side.split()] for side in (inputs, outputs))
        return helper.make_graph(nodes, "part", *ports)

    then, otherwise = (graph([node(kind, "state", kind)], "", kind) for kind in ("Neg", "Exp"))
    steps = [
        node("ReduceMax", "state", "m", keepdims=0),
        node("Greater", "m zero", "c"),
        node("Identity", "on", "more"),
    ]
    steps += [node("If", "c", "next", then_branch=then, else_branch=otherwise)]
    loop = node("Loop", "trips _ x", body=graph(steps, "trip on state", "more next"))
    onnx.save(make_model([loop], {"x": X}, {"trips": np.int64(2), "zero": np.float32(0)}), path)


def test_subgraphs_are_stored_as_they_are_compiled(path, loads):
    save_branches_in_a_loop(path)
    session = sardonyx.InferenceSession(path)
    for x, expected in (X - 1, X - 1), (X, np.exp(-X)):
        assert_close(session.run(None, {"x": x})[0], expected)
    assert session.wait_for_cache() == ""
    assert_close(result(path, x=-X), -np.exp(-X))
    assert len(loads) == 1
    assert start(path).communicate()[0].split() == [result(path, x=np.ones_like(X)).tobytes().hex()]


def test_a_branch_that_was_not_stored_is_compiled(path, loads):
    save_branches_in_a_loop(path)
    for x, expected, compiled in (X - 1, X - 1, 1), (X - 1, X - 1, 1), (X, np.exp(-X), 2), (X, np.exp(-X), 2):
        assert_close(result(path, x=x), expected)
        assert len(loads) == compiled


@pytest.mark.parametrize("name", ["index", "*.arrays"])
@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "remove"])
def test_a_damaged_entry_is_replaced(path, cache, loads, name, harm):
    expected = result(path)
    [file] = cache.glob(f"*/{name}")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes({"cut": data[: len(data) // 2], "flip": data}.get(harm, b""))
    if harm == "remove":
        file.unlink()
    for _ in range(2):
        np.testing.assert_array_equal(result(path), expected)
    assert len(loads) == 2


def test_a_full_disk_leaves_nothing_behind(path, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    assert_close(result(path), X @ W)
    assert not list(cache.iterdir())
    outcome = CliRunner().invoke(main, ["compile", str(path)])
    assert outcome.exit_code == 1 and "No space left" in outcome.output


def test_a_read_only_cache_serves_what_it_has(path, loads, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    result(path)
    for name in "utime", "mkdir":
        monkeypatch.setattr(os, name, refuse)
    assert_close(result(path), X @ W)
    assert_close(result(save_product(path, -W)), X @ -W)
    assert len(loads) == 2


@pytest.mark.parametrize("name", ["", "*/index", "*/*.arrays"])
def test_what_others_can_write_to_is_refused(path, cache, loads, name):
    result(path)
    (next(cache.glob(name)) if name else cache).chmod(0o770)
    with pytest.warns(UserWarning, match="other users can write"):
        assert_close(result(path), X @ W)
    assert len(loads) == 2


def test_the_least_recently_used_entry_makes_room(tmp_path, cache):
    def add(letter, size):
        entry.add(cache / f"{letter * 64}.entry", None, entry.Addition([(None, np.zeros(size, np.uint8))]), 25_000)
        return "".join(usage.path.name[0] for usage in folder.entries(cache))

    for letter in "ab":
        add(letter, 10_000)
    os.utime(cache / f"{'b' * 64}.entry", (0, 0))
    assert sorted(add("c", 10_000)) == ["a", "c"]
    with pytest.raises(OSError, match="larger than"):
        add("d", 30_000)
    assert len(folder.entries(cache)) == 2


def test_arrays_of_every_kind_survive(cache, rng):
    arrays = [
        normal(rng, 700_001),
        np.float32(2),
        np.array(3),
        np.zeros((0, 2), bool),
        X.T,
        X.astype(ml_dtypes.bfloat16),
    ]
    arrays += [np.array([["a", "é"]], object), np.array(["ab"]), normal(rng, 1 << 19)]
    entry.add(place := cache / f"{'a' * 64}.entry", None, entry.Addition([(None, arrays)]), 10**8)
    for copy, array in zip(entry.Entry(place).value(0), arrays, strict=True):
        assert type(copy) is type(array)
        np.testing.assert_array_equal(copy, array, strict=True)


def test_only_plain_data_is_encoded_or_decoded():
    with pytest.raises(encoding.NotPlainData):
        encoding.encode([len])
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        encoding.decode(pickle.dumps(len), {}.get)


def test_the_commands_fill_show_and_clear(path, cache, loads):
    def shown(*arguments):
        return json.loads(CliRunner().invoke(main, ["cache", "--json", *arguments]).output)["entries"]

    save_product(path, free=[0])
    assert shown() == []
    filled = CliRunner().invoke(main, ["compile", str(path), "--dim", "x_0=8", "--json"])
    assert json.loads(filled.stdout)["folder"] == str(cache)
    loads.clear()
    assert_close(result(path), X @ W)
    assert not loads
    assert [(item["model"], item["programs"]) for item in shown()] == [(str(path), 1)]
    (cache / "notes.entry").mkdir()
    assert shown("--clear") == []
    assert [file.name for file in cache.iterdir()] == ["notes.entry"]


def test_a_pickled_session_finds_its_model_from_another_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    data = pickle.dumps(sardonyx.InferenceSession(path.name))
    monkeypatch.chdir(path.parent.parent)
    assert_close(pickle.loads(data).run(None, {"x": X})[0], X @ W)


@pytest.mark.parametrize("free", [(), [0]])
def test_deleting_a_session_frees_weights_and_code_without_the_collector(path, monkeypatch, free):
    monkeypatch.setenv("SARDONYX_CACHE", "0")
    result(save_product(path, np.tile(W, 60), free))  # the pool's code stays for good
    made, originals = [], []
    allocate, link, open_model = pages.allocate, Library.__init__, prepared.open_model

    def allocating(size):
        made.append(weakref.ref((block := allocate(size)).base))
        return block

    def opening(*given):
        loaded = open_model(*given)
        originals.append(weakref.ref(loaded.model.graph.initializers["w"].const_value.numpy()))
        return loaded

    monkeypatch.setattr(pages, "allocate", allocating)
    monkeypatch.setattr(prepared, "open_model", opening)
    monkeypatch.setattr(Library, "__init__", lambda self, *given: made.append(weakref.ref(self)) or link(self, *given))
    gc.disable()
    try:
        session = sardonyx.InferenceSession(path)
        session.run(None, {"x": X})
        assert originals[0]() is None
        del session
        assert len(made) > 2
        assert not [reference() for reference in made + originals if reference() is not None]
    finally:
        gc.enable()
