"""The CUDA provider as users meet it."""

import gc
import importlib.metadata
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from providers import CPU, CUDA, assert_agrees, on_gpu
from support import assert_close, make_model, node, normal

import sardonyx
from sardonyx import InferenceSession, OrtValue
from sardonyx.cli.main import main
from sardonyx.cuda import open_device, toolchain, triton_version

X = np.arange(6, dtype=np.float32).reshape(2, 3)
NEGATION = make_model([node("Neg", "x")], {"x": X}, free=(0,))


@pytest.fixture
def layer(rng, tmp_path):
    """A model's path, a feed and the result."""
    x, w = normal(rng, 200, 16), normal(rng, 16, 64)
    onnx.save(make_model([node("MatMul", "x w")], {"x": x}, {"w": w}), tmp_path / "model.onnx")
    return tmp_path / "model.onnx", {"x": x}, x @ w


def test_it_is_listed_but_not_the_default(card):
    assert (sardonyx.get_available_providers(), sardonyx.get_device()) == ([CUDA, CPU], "GPU")
    for providers in None, [CPU, CUDA]:
        assert InferenceSession(NEGATION.SerializeToString(), providers=providers).get_providers() == [CPU]
    assert on_gpu(NEGATION).get_provider_options() == {CUDA: {"device_id": "0"}, CPU: {}}


def assert_unavailable(reason, options=None):
    provider = CUDA, options or {}
    with pytest.raises(sardonyx.EPFail, match=reason):
        InferenceSession(NEGATION.SerializeToString(), providers=[provider])
    with pytest.warns(UserWarning, match=reason):
        assert InferenceSession(NEGATION.SerializeToString(), providers=[provider, CPU]).get_providers() == [CPU]


def test_errors_say_what_is_missing(simulated):
    assert_unavailable("no CUDA device 2: the driver shows 2", {"device_id": 2})
    with pytest.raises(sardonyx.InvalidArgument, match="device_id"):
        on_gpu(NEGATION, "first")
    simulated.attributes["COMPUTE_CAPABILITY_MAJOR"] = 7
    assert_unavailable("compute capability 7.0")
    simulated.devices = 0
    assert_unavailable("CUDA_ERROR_NO_DEVICE")
    assert sardonyx.get_available_providers() == [CPU]


def test_without_the_extra(monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    triton_version.cache_clear()
    open_device.cache_clear()
    assert_unavailable(r"triton is missing: pip install 'sardonyx\[cuda\]'")


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "3.60.0"])
def test_a_triton_of_unknown_conventions_is_refused(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    triton_version.cache_clear()
    open_device.cache_clear()
    assert_unavailable(f"needs Triton 3.6 to 3.9, not {version}")


def test_the_cpu_provider_imports_none_of_it():
    script = "import sardonyx, sys; sardonyx.InferenceSession(sys.stdin.buffer.read()); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], input=NEGATION.SerializeToString(), capture_output=True, check=True
    )
    assert not {b"triton", b"cuda", b"sardonyx.cuda.runtime.device"} & set(done.stdout.split())


def test_device_id_selects_the_card(simulated, layer):
    path, feed, expected = layer
    gpu = pickle.loads(pickle.dumps(on_gpu(path, "1")))
    assert_close(gpu.run(None, feed)[0], expected)
    assert simulated.bytes_on(1) and not simulated.bytes_on(0)


def test_set_providers_moves_the_model(simulated):
    running = InferenceSession(NEGATION.SerializeToString())
    for providers, on_device in ([CUDA], True), ([CPU], False):
        running.set_providers(providers)
        assert [timing.on_device for timing in running.profile_kernels({"x": X})] == [on_device]


def test_the_profile_shows_what_ran_on_the_cpu(card, rng, tmp_path):
    nodes = [node("Exp", "x", "e"), node("TopK", "e k", "v i"), node("Neg", "v")]
    feed = {"x": normal(rng, 3, 20)}
    model = make_model(nodes, feed, {"k": [4]}, ("y", "i", "e"))
    gpu = on_gpu(model, enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    y, i, e = gpu.run(None, feed)
    assert_close(e, np.exp(feed["x"]))
    assert (i == np.argsort(-e)[:, :4]).all() and (y == -np.take_along_axis(e, i, 1)).all()
    events = [x["args"] for x in json.loads(Path(gpu.end_profiling()).read_text()) if x["cat"] == "Node"]
    on_cpu = {origin.split()[0] for x in events if x["provider"] == CPU for origin in x["nodes"]}
    on_card = {origin.split()[0] for x in events if x["provider"] == CUDA for origin in x["nodes"]}
    assert on_cpu == {"TopK"} and on_card >= {"Exp", "Neg"}


def test_host_calls_between_kernels(card):
    nodes = [node("Relu", "x", "r"), node("Unique", "r", "u"), node("Neg", "u")]
    assert_agrees(make_model(nodes, {"x": X}), {"x": X}, {"x": X - 3}, on_cpu=["host"])


def test_a_shape_that_comes_again_replays_a_graph(simulated, rng):
    nodes = [node("Exp", "x", "a"), node("Softmax", "x", "b"), node("MatMul", "a w", "c"), node("MatMul", "b w", "d")]
    w = normal(rng, 30, 16)
    gpu = on_gpu(make_model([*nodes, node("Sub", "c d")], {"x": normal(rng, 1, 30)}, {"w": w}, free=(0,)))
    for _ in range(4):
        x, before = normal(rng, 5, 30), simulated.calls.copy()
        simulated.transferred = simulated.pageable = 0
        [y] = gpu.run(None, {"x": x})
        assert_close(y, (np.exp(x) - np.exp(x) / np.exp(x).sum(1, keepdims=True)) @ w)
    assert set(simulated.calls - before) == {
        "cuCtxPushCurrent",
        "cuMemcpyAsync",
        "cuGraphLaunch",
        "cuStreamSynchronize",
        "cuCtxPopCurrent",
    }
    assert (simulated.calls["cuGraphInstantiate"], simulated.calls["cuGraphLaunch"]) == (1, 3)
    assert (simulated.transferred, simulated.pageable) == (x.nbytes + y.nbytes, 0)


def test_graphs_are_bounded(simulated, monkeypatch):
    monkeypatch.setattr("sardonyx.cuda.runtime.launch.REMEMBERED_SHAPES", 3)
    gpu = on_gpu(NEGATION)
    for rows in [9, 9, 8, 8, 7, 7, 6, 6, 5, 5, 0, 0, 9]:
        assert gpu.run(None, {"x": np.ones((rows, 3), np.float32)})[0].sum() == -3 * rows
    assert simulated.calls["cuGraphInstantiate"] - simulated.calls["cuGraphExecDestroy"] == 2


def test_a_held_output_is_never_reused(card):
    x = np.ones((11000, 3), np.float32)
    gpu = on_gpu(NEGATION)
    outputs = [gpu.run(None, {"x": x * n})[0] for n in range(3)]
    del gpu
    gc.collect()
    assert all((y == -n).all() and y.flags.writeable for n, y in enumerate(outputs))


def test_threads_share_a_session(card):
    gpu = on_gpu(NEGATION)
    feeds = [{"x": X[: 1 + n % 2] + n} for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda feed: (gpu.run(None, feed)[0] == -feed["x"]).all(), feeds))


def test_the_session_survives_running_out_of_memory(card):
    nodes = [node("Expand", "x shape", "e"), node("CumSum", "e axis", "c"), node("ReduceMax", "c")]
    feed = {"x": np.float32([1]), "shape": np.array([3, 5])}
    gpu = on_gpu(make_model(nodes, feed, {"axis": 0}))
    for _ in range(2):
        with pytest.raises(sardonyx.RuntimeException, match="on CUDA device 0: out of memory"):
            gpu.run(None, feed | {"shape": np.array([3, 1 << 36])})
        assert gpu.run(None, feed)[0].item() == 3


def test_memory_is_given_back(simulated, layer):
    gpu, options = on_gpu(layer[0]), sardonyx.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    gpu.run(None, layer[1], options)
    assert simulated.bytes_on(0) == 16 * 64 * 4  # the weights
    del gpu
    gc.collect()
    assert not simulated.bytes_on(0) and not simulated.objects


def test_tuning_and_kernels_go_in_the_cache(simulated, layer, monkeypatch, tmp_path):
    path, feed, expected = layer
    monkeypatch.setenv("SARDONYX_CACHE", "1")
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path / "cache"))
    assert on_gpu(path, use_deterministic_compute=False).wait_for_cache() == ""
    rivals = set(simulated.launched)
    assert len(rivals) > 1

    monkeypatch.setattr(toolchain, "compile_kernels", lambda *_: pytest.fail("something was compiled"))
    simulated.launched.clear()
    gpu = on_gpu(path, use_deterministic_compute=False)
    assert_close(gpu.run(None, feed)[0], expected)
    assert len(simulated.launched) == 1 and gpu.profile_kernels(feed)[0].tasks == 2  # the stand-in times by programs
    assert not InferenceSession(path, gpu.get_session_options()).profile_kernels(feed)[0].on_device


def test_a_tile_must_fit_the_shared_memory(simulated, layer, monkeypatch):
    from simulator import as_image

    path, feed, expected = layer
    monkeypatch.setattr(toolchain, "compile_kernel", lambda x, *_: as_image(x, x.warps * 40_000))
    assert_close(on_gpu(path).run(None, feed)[0], expected)
    assert [source.warps for source in simulated.launched] == [4]


def test_bound_tensors_stay_on_the_card(card, request):
    gpu = on_gpu(make_model([node("Concat", "past x", axis=0)], {"past": X, "x": X}, free=(0,)))
    binding, values = gpu.io_binding(), [OrtValue.ortvalue_from_numpy(X, "cuda")]
    binding.bind_ortvalue_input("x", values[0])
    binding.bind_output("y", "cuda")
    driver = request.getfixturevalue(card)
    for _ in range(4):
        before = driver and driver.transferred
        binding.bind_ortvalue_input("past", values[-1])
        binding.synchronize_inputs()
        gpu.run_with_iobinding(binding)
        values += binding.get_outputs()
    assert before == (driver and driver.transferred)
    for count, value in enumerate(values, 1):
        assert (value.device_name(), value.shape(), value.data_type()) == ("cuda", [2 * count, 3], "tensor(float)")
        np.testing.assert_array_equal(value.numpy(), np.tile(X, (count, 1)))
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], values[-1].numpy())


@pytest.mark.parametrize("provider", [CUDA, CPU])
def test_pointers_on_the_card(card, provider):
    running = InferenceSession(NEGATION.SerializeToString(), providers=[provider])
    value = OrtValue.ortvalue_from_shape_and_type([7], np.float32, "cuda")
    assert not value.numpy().any()
    value.update_inplace(np.arange(7, dtype=np.float32))
    binding, place = running.io_binding(), ("cuda", 0, np.float32, [2, 3], value.data_ptr() + 4)
    binding.bind_input("x", *place)  # not aligned, and the output overlaps it
    binding.bind_output("y", *place)
    for sign in -1, 1, -1:
        running.run_with_iobinding(binding)
        np.testing.assert_array_equal(value.numpy(), sign * np.arange(7))
    with pytest.raises(RuntimeError, match="do not lie on CUDA device 0"):
        binding.bind_input("x", *place[:-1], X.ctypes.data)
    binding.bind_output("y", "cuda", 0, np.float32, [3, 2], value.data_ptr())
    with pytest.raises(RuntimeError, match=r"bound to float32 of shape \[3, 2\]"):
        running.run_with_iobinding(binding)
    with pytest.raises(sardonyx.InvalidArgument, match="must have shape"):
        running.run(None, {"x": value})


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_dlpack_shares_memory(card, version):
    value = OrtValue.ortvalue_from_numpy(X, "cuda")
    address, capsule = value.data_ptr(), value.__dlpack__(max_version=version)
    assert value.__dlpack_device__() == (2, 0) and OrtValue.from_dlpack(value).data_ptr() == address
    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(value)
    del value
    other, shared = OrtValue.ortvalue_from_numpy(-X, "cuda"), OrtValue.from_dlpack(capsule)
    assert (shared.device_name(), shared.data_ptr()) == ("cuda", address) and other.data_ptr() != address
    np.testing.assert_array_equal(on_gpu(NEGATION).run(None, {"x": shared})[0], -X)
    with pytest.raises(RuntimeError, match="has been used"):
        OrtValue.from_dlpack(capsule)


def test_dlpack_with_cupy(real):
    cupy = pytest.importorskip("cupy")
    gpu = on_gpu(NEGATION)
    binding = gpu.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(cupy.asarray(X) * 2))
    binding.bind_output("y", "cuda")
    gpu.run_with_iobinding(binding)
    np.testing.assert_array_equal(cupy.from_dlpack(binding.get_outputs()[0]).get(), -2 * X)


def test_the_engine_and_perf(simulated, tmp_path):
    onnx.save(NEGATION, path := tmp_path / "model.onnx")
    engine = sardonyx.Engine(sardonyx.EngineConfig(path, enable_cuda=True))
    np.testing.assert_array_equal(engine.run_inference(X).outputs[0], -X)
    assert len(simulated.launched) == 1
    result = CliRunner().invoke(main, ["perf", str(path), "-e", "cuda", "-I", "-r", "3"])
    assert "Total inference requests: 3" in result.output and len(simulated.launched) == 5
