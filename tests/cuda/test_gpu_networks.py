"""Small versions of the benchmark networks: their results, and their kernels compiled for an H100."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from providers import assert_agrees
from support import make_model, node, normal

from bench.encoder import encoder, tokens
from bench.standins import Net
from sardonyx.cuda import toolchain

compile_kernel = toolchain.compile_kernel  # the real one
H100_SHARED_BYTES = 227 << 10


def start(channels):
    net = Net()
    net.channels["x"] = channels
    return net


def finish(net, rng, *shapes):
    declared = [sizes[0] if len(set(sizes)) == 1 else f"size{n}" for n, sizes in enumerate(zip(*shapes, strict=True))]
    return net.model(11, {"x": declared}, {"y": None}), [{"x": normal(rng, *shape)} for shape in shapes]


def super_resolution(rng):
    net = start(1)
    x = net.conv(net.op("Relu", net.conv("x", 16, 5)), 9, 3)
    x = net.op("Transpose", net.op("Reshape", x, net.ints([-1, 1, 3, 3, 7, 7])), perm=[0, 1, 4, 2, 5, 3])
    net.op("Reshape", x, net.ints([-1, 1, 21, 21]), name="y")
    return finish(net, rng, (1, 1, 7, 7), (2, 1, 7, 7))


def shufflenet(rng):
    net = start(44)
    x = net.max_pool("x", 3, 2)
    for _ in range(2):
        left, right = net.op("Split", x, outputs=2, axis=1, split=[22, 22])
        right = net.op("Relu", net.batch_norm(net.conv(right, 22, 1, bias=False)))
        x = net.concat(left, net.conv(right, 22, 3, group=22))
        x = net.op("Transpose", net.op("Reshape", x, net.ints([1, 2, 22, 4, 4])), perm=[0, 2, 1, 3, 4])
        x = net.op("Reshape", x, net.ints([1, -1, 4, 4]))
    x = net.op("ReduceMean", net.conv(x, 24, 1), axes=[2, 3], keepdims=0)
    net.op("Gemm", x, net.const(normal(rng, 10, 24)), net.const(normal(rng, 10)), transB=1, name="y")
    return finish(net, rng, (1, 44, 8, 8))


def yolo(rng):
    net = start(16)
    x = net.conv(net.op("Transpose", "x", perm=[0, 3, 1, 2]), 16, 3, 2, pads=[1, 1, 0, 0])
    x = net.op("Mul", x, net.op("Tanh", net.op("Log", net.op("Add", net.op("Exp", x), net.const(1.0)))))
    x = net.op("LeakyRelu", net.conv(net.concat(net.max_pool(x, 5, 1), x), 18, 1), alpha=0.1)
    x = net.op(
        "Transpose", net.op("Resize", x, net.const([]), net.const([1, 1, 2, 2]), mode="linear"), perm=[0, 2, 3, 1]
    )
    box, classes = net.op("Split", net.op("Reshape", x, net.ints([0, 0, 0, 3, 6])), outputs=2, axis=-1, split=[4, 2])
    net.op("Concat", box, net.op("Sigmoid", classes), axis=-1, name="y")
    return finish(net, rng, (1, 4, 4, 16))


def fcn(rng):
    net = start(3)
    x = net.op("Relu", net.conv("x", 16, 7, 2))
    x = net.op("Relu", net.op("Add", net.conv(x, 16, 3, dilation=2), x))
    sizes = net.op("Concat", net.dims(x, 0, 2), net.dims("x", 2, 4), axis=0)
    spacing = {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}
    net.op("Resize", x, net.const([]), net.const([]), sizes, **spacing, name="y")
    return finish(net, rng, (1, 3, 10, 12), (2, 3, 7, 5))


def transformer(_):
    return encoder(layers=1, heads=2, head=16, words=50), [tokens(2, 9, 50), tokens(1, 70, 50)]


def half_layers(rng):
    x = normal(rng, 1, 16, 4, 16).astype(np.float16)
    weights = {"a": (normal(rng, 16, 16, 3, 3) / 8).astype(np.float16), "b": normal(rng, 16, 16).astype(np.float16)}
    nodes = [node("Conv", "x a", "h", pads=[1] * 4), node("Relu", "h", "r"), node("MatMul", "r b")]
    return make_model(nodes, {"x": x}, weights), [{"x": x}]


NETWORKS = [super_resolution, shufflenet, yolo, fcn, transformer]


def assert_compiles(sources, folder):
    """Each has the parameters that a launch passes, fits the card's shared memory, and spills no registers."""
    import triton

    for number, source in enumerate(dict.fromkeys(sources)):
        kernel = compile_kernel(source, 90, folder / f"kernel{number}.py")
        (folder / "kernel.cubin").write_bytes(kernel.image.tobytes())
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-elf", folder / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.findall(r"Ordinal : \w+\s+Offset\s+: \w+\s+Size\s+: (\w+)", report) == ["0x8"] * (
            len(source.signature) + 2
        )
        assert "Function kernel:" in report and "STACK:0 " in report
        assert kernel.threads == 32 * source.warps and kernel.shared_bytes <= H100_SHARED_BYTES


@pytest.fixture
def folder(tmp_path, monkeypatch) -> Path:
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("network", NETWORKS)
def test_agrees_and_compiles(simulated, rng, folder, network):
    model, feeds = network(rng)
    kinds = assert_agrees(model, *feeds)
    assert "attention" in kinds if network is transformer else "convolution" in kinds
    assert_compiles(simulated.launched, folder)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("fast", 5e-3)])
def test_agrees_on_a_card(real, rng, network, precision, tolerance):
    model, feeds = network(rng)
    assert_agrees(model, *feeds, tolerance=tolerance, precision=precision, use_deterministic_compute=False)


def test_float16_layers_stay_float16(simulated, rng, folder):
    model, feeds = half_layers(rng)
    assert_agrees(model, *feeds, tolerance=2e-3)
    assert {kind for source in simulated.launched for _, kind in source.signature} == {"*fp16"}
    products = [source for source in simulated.launched if "tl.dot" in source.text]
    assert len(products) == 2 and not any("tf32" in source.text for source in products)
    assert_compiles(products[:1], folder)


def test_the_toolchain_leaves_no_files(triton, folder):
    from sardonyx.cuda.kernels.maths import PRELUDE
    from sardonyx.cuda.kernels.source import Source

    source = Source(f"{PRELUDE}\n@triton.jit\ndef kernel(p0):\n    tl.store(p0, 1)\n", (("p0", "*i32"),), 1, 1)
    assert toolchain.compile_kernels([source], 90)[source].image[:4].tobytes() == b"\x7fELF"
    assert not list(folder.iterdir())
