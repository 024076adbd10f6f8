"""What holds of compiled programs, whatever the model."""

import ctypes
import ctypes.util
import pickle
import platform

import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, session

from bench import standins
from sardonyx import InvalidArgument
from sardonyx.compiler.recorder import Recorder
from sardonyx.cpu import backend
from sardonyx.cpu.executor import executor_code
from sardonyx.cpu.generate import generate_steps
from sardonyx.llvm.toolchain import compile_module
from sardonyx.processors import target as targets
from sardonyx.runtime import executable
from sardonyx.runtime.interpreter import LoadedProgram
from sardonyx.runtime.program import Segment
from sardonyx.runtime.segment import Settings


@pytest.fixture
def programs(monkeypatch):
    """Each program that is compiled."""
    compiled, finish = [], Recorder.finish

    def recording(self, *arguments, **keywords):
        compiled.append(finish(self, *arguments, **keywords))
        return compiled[-1]

    monkeypatch.setattr(Recorder, "finish", recording)
    return compiled


def segments(program):
    return [step for step in program.steps if isinstance(step, Segment)]


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (standins.fcn_resnet101, [(1, 3, 65, 65), (1, 3, 40, 97), (2, 3, 33, 18)]),
        (standins.yolov4, [(1, 416, 416, 3), (2, 416, 416, 3)]),
        (standins.super_resolution, [(1, 1, 224, 224), (3, 1, 224, 224)]),
        (standins.shufflenet_v2, [(1, 3, 224, 224)]),
    ],
    ids=["fcn", "yolo", "super-resolution", "shufflenet"],
)
def test_a_network_is_one_native_call_compiled_once(rng, programs, build, shapes):
    model = build()
    running = session(model)
    for shape in shapes:
        feed = {model.graph.input[0].name: rng.random(shape, np.float32)}
        for actual, expected in zip(running.run(None, feed), oracle(model, feed), strict=True):
            assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)
    assert [len(segments(program)) for program in programs] == [1]


@pytest.fixture
def mixed(rng):
    """A model with every kind of kernel, and its feed."""
    nodes = [
        node("Conv", "x w3", "a", pads=[1] * 4),
        node("Mish", "a", "b"),
        node("Conv", "b depthwise", "c", group=32, pads=[1] * 4),
        node("Conv", "c w3", "d", strides=[2, 2], pads=[1] * 4),
        node("MaxPool", "d", "e", kernel_shape=[2, 2]),
        node("Transpose", "e", "f", perm=[0, 2, 3, 1]),
        node("MatMul", "f matrix", "g"),
        node("Softmax", "g", "y"),
        node("TopK", "g three", "best places"),
        node("ReduceSum", "b", "z"),
    ]
    weights = {
        "w3": normal(rng, 32, 32, 3, 3) / 17,
        "depthwise": normal(rng, 32, 1, 3, 3),
        "matrix": normal(rng, 32, 50),
        "three": [3],
    }
    feed = {"x": normal(rng, 1, 32, 60, 60)}
    return make_model(nodes, feed, weights, ["y", "z", "best"], free=(0, 2, 3)), feed


def test_results_do_not_depend_on_the_thread_count(mixed):
    model, feed = mixed
    first, *others = (session(model, threads).run(None, feed) for threads in (1, 2, 7))
    for outputs in others:
        assert [y.tobytes() for y in outputs] == [y.tobytes() for y in first]


def test_a_program_is_plain_data(mixed, programs):
    model, feed = mixed
    expected = session(model).run(None, feed)
    saved = pickle.dumps(programs[0])
    assert not [name for name in (b"plan", b"cpu", b"ops", b"compiler") if b"sardonyx." + name in saved]
    for actual, wanted in zip(LoadedProgram(pickle.loads(saved), Settings(2)).run([feed["x"]]), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("name", "machine"), [("neon", 183), ("avx512", 62), ("avx2", 62), ("sse4", 62)])
def test_every_target_compiles_on_any_host(mixed, monkeypatch, name, machine):
    target, objects = targets.TARGETS[name], [executor_code(targets.TARGETS[name])]

    def also_for_the_target(kernels, host, *rest):
        objects.extend(compile_module(step.text, target) for step in generate_steps(kernels, target, *rest))
        return generate_steps(kernels, host, *rest)

    monkeypatch.setattr(backend, "generate_steps", also_for_the_target)
    session(mixed[0]).run(None, mixed[1])
    assert len(objects) > 8
    assert {int.from_bytes(code[18:20], "little") for code in objects if code.startswith(b"\x7fELF")} <= {machine}


def test_each_target_of_the_host_can_be_forced(mixed, monkeypatch):
    model, feed = mixed
    expected = oracle(model, feed)[0]
    for name in targets.host_targets():
        monkeypatch.setenv("SARDONYX_TARGET", name)
        assert targets.current_target().name == name
        assert_close(session(model).run(None, feed)[0], expected, 1e-4)
    monkeypatch.setenv("SARDONYX_TARGET", "z80")
    with pytest.raises(InvalidArgument, match="z80"):
        session(model)


def test_a_size_from_data_splits_the_program_but_compiles_once(rng, programs):
    feed = {"x": normal(rng, 24), "shape": np.array([4, 6])}
    running = session(
        make_model([node("Reshape", "x shape", "r"), node("Softmax", "r", "s"), node("NonZero", "s")], feed)
    )
    for rows in 4, 2, 3, 12:
        [y] = running.run(None, feed | {"shape": np.array([rows, 24 // rows])})
        np.testing.assert_array_equal(y, np.ones((rows, 24 // rows)).nonzero())
    assert len(programs) == 1


def test_variants_are_bounded(rng, programs):
    feed = {"x": normal(rng, 1, 1, 2), "scales": np.float32([1, 1, 1])}
    running = session(make_model([node("Resize", "x _ scales")], feed))
    scales = [*range(1, executable.MAX_VARIANTS + 2), executable.MAX_VARIANTS, 1]
    for scale in scales:
        [y] = running.run(None, feed | {"scales": np.float32([1, 1, scale])})
        np.testing.assert_array_equal(y, feed["x"].repeat(scale, 2))
    assert len(programs) == len(scales) - 1  # the last but one was remembered, and the first forgotten


def test_a_long_chain_compiles(rng):
    x = normal(rng, 50)
    nodes = [node("Neg" if n % 2 else "Abs", f"v{n}", f"v{n + 1}") for n in range(3000)]
    [y] = session(make_model(nodes, {"v0": x}, outputs=["v3000"])).run(None, {"v0": x})
    np.testing.assert_array_equal(y, -np.abs(x))


def test_the_callers_rounding_mode_is_neither_used_nor_changed():
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800 if platform.machine() == "x86_64" else 0x400000
    feed = {"x": np.ones(3, np.float32)}
    running = session(make_model([node("Add", "x tiny")], feed, {"tiny": np.float32(1e-10)}))
    libm.fesetround(upward)
    try:
        [y], mode = running.run(None, feed), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert (y.tolist(), mode) == ([1, 1, 1], upward)


def test_a_large_output_is_reused_only_once_every_view_of_it_is_dropped():
    x = np.ones((512, 512), np.float32)
    running = session(make_model([node("Neg", "x")], {"x": x}))
    corner = running.run(None, {"x": x})[0][:2, :2]
    address = corner.ctypes.data
    later = [running.run(None, {"x": 5 * x})[0] for _ in range(3)]
    np.testing.assert_array_equal(corner, -np.ones((2, 2)))
    assert address not in [y.ctypes.data for y in later]
    del corner
    assert running.run(None, {"x": x})[0].ctypes.data == address


def test_an_input_keeps_its_bits_when_another_variant_is_compiled(rng):
    feed = {"x": normal(rng, 1, 64, 40, 40), "z": normal(rng, 1, 64, 1, 1)}
    nodes = [node("Add", "x z", "s"), node("Conv", "s w")]
    running = session(make_model(nodes, feed, {"w": normal(rng, 64, 64, 3, 3)}, free=(0, 2, 3)))
    [first] = running.run(None, feed)
    running.run(None, feed | {"x": normal(rng, 2, 64, 3, 3)})
    np.testing.assert_array_equal(running.run(None, feed)[0], first)
