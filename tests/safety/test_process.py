"""A session as a guest in a process: threads, forks, signals, the floating-point mode and odd arrays."""

import ctypes
import gc
import mmap
import os
import platform
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from forcing import force_costs
from onnx import TensorProto
from support import assert_close, make_model, node, normal, run, session

import sardonyx
from sardonyx.runtime import pool
from sardonyx.runtime.abi import PoolHeader
from sardonyx.runtime.system import locks, resources
from sardonyx.runtime.system.compiling import compiling

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def network(rng):
    """A model with a convolution, a product and reductions, and a maker of feeds for it."""
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Softmax", "a", "b", axis=1),
        node("MatMul", "b m", "y"),
        node("ReduceSum", "a", "total"),
    ]
    weights = {"w": normal(rng, 32, 16, 3, 3), "m": normal(rng, 40, 50)}
    model = make_model(nodes, {"x": normal(rng, 1, 16, 8, 40)}, weights, outputs=("y", "total"), free=(2,))
    return model, lambda height=48: {"x": normal(rng, 1, 16, height, 40)}


def same_bits(first, second):
    return [a.tobytes() for a in first] == [a.tobytes() for a in second]


def in_child(action):
    """Whether `action` returns something true in a forked process."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)  # ends a deadlock
        os._exit(not action())
    finally:
        os._exit(1)


def test_the_number_of_threads_changes_no_bit(network, monkeypatch):
    monkeypatch.setattr(resources, "processors", lambda: 64)
    model, feed = network[0], network[1]()
    first, *others = (session(model, threads).run(None, feed) for threads in (1, 2, 3, 7))
    assert all(same_bits(first, other) for other in others)


def test_many_callers_share_a_session_from_its_first_run(network):
    model, make_feed = network
    feeds = [make_feed(height) for height in (48, 48, 31, 40)] * 50
    shared = session(model)
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda feed: shared.run(None, feed), feeds))
    alone = [shared.run(None, feed) for feed in feeds[:4]]
    assert all(same_bits(result, alone[number % 4]) for number, result in enumerate(results))


def test_no_more_workers_start_than_there_are_processors(network, monkeypatch):
    monkeypatch.setattr(resources, "processors", lambda: 2)
    model, feed = session(network[0], threads=200), network[1]()
    assert in_child(lambda: model.run(None, feed) and pool._pools[0].words[PoolHeader.WORKERS] == 1)


def test_a_fork_amid_runs_gets_workers_of_its_own(network):
    model, feed, stop = session(network[0]), network[1](), threading.Event()
    expected = model.run(None, feed)

    def keep_running():
        while not stop.is_set():
            model.run(None, feed)

    with ThreadPoolExecutor(1) as background:
        background.submit(keep_running)
        try:
            assert all(in_child(lambda: same_bits(model.run(None, feed), expected)) for _ in range(5))
        finally:
            stop.set()


def test_a_fork_amid_a_compilation_can_compile(network, monkeypatch):
    """Another thread is stopped inside the first run, with the compiler's locks held."""
    model, feed, parent = session(network[0]), network[1](), os.getpid()
    inside, forked, link = threading.Event(), threading.Event(), llvm.JITLibraryBuilder.link

    def paused(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return link(*arguments)

    monkeypatch.setattr(llvm.JITLibraryBuilder, "link", paused)
    with ThreadPoolExecutor(1) as background:
        background.submit(model.run, None, feed).add_done_callback(lambda _: inside.set())
        inside.wait()
        works = in_child(lambda: np.isfinite(model.run(None, feed)[0]).all())
        forked.set()
    assert works


def test_the_thread_that_forks_keeps_its_locks():
    lock = locks.Lock()
    with lock:
        assert in_child(lambda: lock.__exit__() is None)


def test_code_loads_where_free_pages_lie_far_apart():
    """As in a process with many large models. Code reaches its constants by 32-bit offsets."""

    def works():
        def reserved(size):
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE, 0)

        feed = {"x": np.zeros(100, np.float32)}
        run([node("Abs", "x")], feed)
        start = np.frombuffer(space := reserved(1 << 40), np.uint8).ctypes.data
        _filling_every_gap = [space, *(reserved(1 << power) for power in range(28, 11, -1) for _ in range(300))]
        for hole in range(start, start + (1 << 40), 1 << 32):
            ctypes.CDLL(None).munmap(ctypes.c_void_p(hole), mmap.PAGESIZE)
        return (run([node("Exp", "x")], feed)[0] == 1).all()

    assert in_child(works)


def test_a_process_exits_cleanly_with_runs_under_way(network, tmp_path):
    (tmp_path / "model.onnx").write_bytes(network[0].SerializeToString())
    program = """if True:
        import sys, threading, numpy, sardonyx
        model, feed = sardonyx.InferenceSession(sys.argv[1]), {"x": numpy.ones((1, 16, 48, 40), "f")}
        model.run(None, feed)
        threading.Thread(target=lambda: any(not model.run(None, feed) for _ in range(10**9)), daemon=True).start()
        model.run(None, feed)
    """
    result = subprocess.run([sys.executable, "-c", program, tmp_path / "model.onnx"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def long_run():
    """A session, and feeds for a short run and for one native call of many minutes."""
    nodes = [node("Mul", "a b", "c"), node("Sin", "c", "d"), node("ReduceSum", "d last")]
    short, long = ({"a": np.ones((n, 1), np.float32), "b": np.ones((1, m), np.float32)} for n, m in SIZES)
    model = session(make_model(nodes, short, {"last": [1]}, free=True))
    model.run(None, short)
    return model, short, long


SIZES = (512, 512), (1 << 22, 1 << 15)


@pytest.fixture
def on_timer():
    """Calls a signal handler each time that the process has computed for a while."""
    previous = signal.getsignal(signal.SIGVTALRM)

    def start(handler, interval=0):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1, interval)

    yield start
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("options", [None, sardonyx.RunOptions()])
def test_ctrl_c_stops_a_native_run(long_run, on_timer, options, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    model, short, long = long_run
    on_timer(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        model.run(None, long, options)
    assert "raise_from_handler" in [entry.name for entry in caught.traceback]
    assert_close(model.run(None, short, options)[0], np.full((512, 1), 512 * np.sin(1)))


def test_a_run_goes_on_after_handlers_that_return(long_run, on_timer):
    (model, short, long), options, results = long_run, sardonyx.RunOptions(), []

    def handler(*_):
        results.append(model.run(None, short)[0])
        options.terminate = len(results) >= 2

    on_timer(handler, interval=0.1)
    with pytest.raises(sardonyx.Fail, match="terminate"):
        model.run(None, long, options)
    assert_close(results[1], np.full((512, 1), 512 * np.sin(1)))


def test_compiling_leaves_the_interpreters_settings_as_they_were(network):
    (model, feed), before = network, (gc.get_threshold(), sys.getswitchinterval())
    session(model).run(None, feed())
    with pytest.raises(sardonyx.InvalidProtobuf):
        sardonyx.InferenceSession(b"no model")
    with compiling(), compiling():
        assert in_child(lambda: (gc.get_threshold(), sys.getswitchinterval()) == before)
    assert (gc.get_threshold(), sys.getswitchinterval()) == before


def test_denormals_are_exact_by_default():
    x = np.resize(np.array([1e-45, -1e-40, 0, 3e-39], np.float32), (4096, 16))
    nodes = [node("Identity", "x"), node("Greater", "x zero", "g"), node("Cast", "x", "c", to=TensorProto.DOUBLE)]
    nodes += [node("Add", "x x", "s"), node("MatMul", "x large", "p"), node("MatMul", "ones tiny", "q")]
    eye = np.eye(16, dtype=np.float32)
    weights = {"zero": np.float32(0), "large": eye * 2**100, "tiny": eye * x[0]}
    results = run(nodes, {"x": x, "ones": np.ones_like(x)}, weights, outputs="ygcspq")
    for actual, expected in zip(results, (x, x > 0, x, x + x, x * 2.0**100, x), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.fixture
def slow_denormals(monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("other processors take denormals at full speed")
    force_costs(monkeypatch, slow_denormals=True)


@pytest.mark.parametrize(("rows", "optimize", "exact"), [(8, True, True), (4096, False, True), (4096, True, False)])
@pytest.mark.usefixtures("slow_denormals")
def test_only_a_large_layer_reads_denormals_as_zero(rows, optimize, exact):
    x = np.full((rows, 32), 1e-40, np.float32)
    nodes = [node("Add", "x x", "before"), node("MatMul", "x w"), node("Sub", "y x", "after")]
    model = make_model(nodes, {"x": x}, {"w": np.eye(32, dtype=np.float32)}, outputs=("before", "y", "after"))
    for actual, expected in zip(
        session(model, optimize=optimize).run(None, {"x": x}), (x + x, x * exact, x * exact - x), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("last", ["Identity", "Log"])
@pytest.mark.parametrize(("depth", "taps"), [(64, 1), (64, 3), (1, 3)], ids=["product", "winograd", "depthwise"])
@pytest.mark.usefixtures("slow_denormals")
def test_an_epilogue_sees_denormals(rng, depth, taps, last):
    nodes = [node("Conv", "x w", "s", group=64 // depth, pads=[taps // 2] * 4), node("Relu", "s", "r")]
    nodes += [node("Add", "r tiny", "e"), node("Add", "e z", "f"), node(last, "f")]
    x, w = abs(normal(rng, 1, 64, 48, 48)), -abs(normal(rng, 64, depth, taps, taps))
    z, tiny = np.full_like(x, 2e-40), np.float32(1e-40)
    [y] = run(nodes, {"x": x, "z": z}, {"w": w, "tiny": tiny})
    np.testing.assert_allclose(y, np.log(z + tiny) if last == "Log" else z + tiny, rtol=1e-6)


def test_negligible_denormal_weights_become_zero(rng):
    x, w = normal(rng, 3, 8), normal(rng, 8, 8)
    w[:, 2], w[5] = 1e-40, -1e-45
    model = make_model([node("MatMul", "x w")], {"x": x}, {"w": w})
    [cleaned] = sardonyx.optimize(model).graph.initializer
    assert np.array_equal(np.frombuffer(cleaned.raw_data, np.float32), np.where(abs(w) < 1e-38, 0, w).ravel())
    assert_close(session(model).run(None, {"x": x})[0], x.astype(np.float64) @ w)


@pytest.mark.parametrize("flushing", "01")
def test_the_callers_floating_point_mode_is_neither_used_nor_changed(rng, flushing):
    x, options, libm = normal(rng, 1 << 16), sardonyx.SessionOptions(), ctypes.CDLL(None)
    x[0], toward_zero = 1e-39, 0xC00 if platform.machine() == "x86_64" else 0xC00000
    options.add_session_config_entry("session.set_denormal_as_zero", flushing)
    model = make_model([node("Mul", "x w")], {"x": x}, {"w": np.float32(1.1)})
    running, expected = sardonyx.InferenceSession(model.SerializeToString(), options), x * np.float32(1.1)
    libm.fesetround(toward_zero)
    try:
        [y] = running.run(None, {"x": x})
        assert libm.fegetround() == toward_zero and (x * 2)[0] > 0
    finally:
        libm.fesetround(0)
    expected[0] *= flushing == "0"
    np.testing.assert_array_equal(y, expected)


ODD_ARRAYS = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("kind", ODD_ARRAYS)
def test_any_layout_of_an_input_works(rng, kind):
    x = normal(rng, 5, 37)
    model, odd = session(make_model([node("Neg", "x")], {"x": x})), ODD_ARRAYS[kind](x)
    for given in odd, x, odd:  # the last is served by what the run before it left
        np.testing.assert_array_equal(model.run(None, {"x": given})[0], -given)


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lays out /proc and the control groups from a dictionary of files."""

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("ROOT", str(tmp_path)) + "\n")
        monkeypatch.setattr(resources, "PROC", Path(tmp_path))

    return lay_out


UNIFIED = {"self/cgroup": "0::/pod/box", "self/mountinfo": "30 2 0:26 / ROOT/g rw shared:4 - cgroup2 cgroup2 rw"}
SEPARATE = {
    "self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/box/inner\n3:memory:/docker/box",
    "self/mountinfo": "1 2 0:3 /docker/box ROOT/c ro - cgroup cgroup rw,cpu,cpuacct\n"
    "1 2 0:4 /docker/box ROOT/m ro - cgroup cgroup rw,memory",
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        (UNIFIED | {"g/pod/box/cpu.max": "max 100000"}, 16),
        (UNIFIED | {"g/pod/box/cpu.max": "800000 100000", "g/pod/cpu.max": "250000 100000"}, 3),
        (UNIFIED | {"g/cpu.max": "10000 100000"}, 1),
        (UNIFIED | {"g/cpu.max": "6400000 100000"}, 16),
        (SEPARATE | {"c/cpu.cfs_quota_us": "-1", "c/cpu.cfs_period_us": "100000"}, 16),
        (SEPARATE | {"c/inner/cpu.cfs_quota_us": "200000", "c/inner/cpu.cfs_period_us": "50000"}, 4),
    ],
)
def test_threads_follow_the_mask_and_the_quota(system, monkeypatch, files, threads):
    system(files)
    monkeypatch.setattr(resources, "processors", lambda: 16)
    monkeypatch.setattr(pool, "_quota", resources.processor_quota)
    assert pool.default_threads() == threads


@pytest.mark.parametrize(
    "files",
    [
        {"meminfo": "MemAvailable: 204800 kB\nSwapFree: 0 kB"},
        UNIFIED | {"g/pod/memory.max": str(300 << 20), "g/pod/memory.stat": f"anon {100 << 20}\nfile {150 << 20}"},
        SEPARATE | {"m/memory.limit_in_bytes": str(300 << 20), "m/memory.stat": f"total_rss {100 << 20}"},
    ],
)
def test_a_run_that_memory_cannot_hold_is_an_error(system, files):
    """Each output would fit alone."""
    system(files)
    feed = {"x": np.ones(1, np.float32), "n": np.array([4])}
    nodes = [node("Expand", "x n"), node("Neg", "y", "z")]
    model = session(make_model(nodes, feed, outputs="yz"))
    with pytest.raises(sardonyx.RuntimeException, match=f"only {200 << 20} are available"):
        model.run(None, feed | {"n": np.array([30 << 20])})
    assert model.run(None, feed)[1].tolist() == [-1] * 4
