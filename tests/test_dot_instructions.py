"""Each target's tiles use its own dot products. They are only compiled, so any host can check them all."""

import platform
import re
from dataclasses import replace

import numpy as np
import pytest
from support import make_model, node, normal, session

from sardonyx.cpu import backend
from sardonyx.cpu.generate import generate_steps
from sardonyx.llvm.toolchain import compile_module
from sardonyx.processors.costs import FAMILIES
from sardonyx.processors.target import TARGETS

ROWS, DEPTH, COLUMNS = 240, 256, 384
ZEN_5 = replace(TARGETS["avx512vnni"], cpu="znver5", costs=FAMILIES["znver5"])


def product(kind, rng):
    """Its node, input and weights."""
    if kind in ("fast", "exact"):
        return node("MatMul", "x w"), normal(rng, ROWS, DEPTH), {"w": normal(rng, DEPTH, COLUMNS)}
    if kind == "blocks":
        attributes = {"K": DEPTH, "N": COLUMNS, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
        weights = {"w": rng.integers(0, 256, (COLUMNS, 8, 16), np.uint8), "s": normal(rng, COLUMNS, 8)}
        return node("MatMulNBits", "x w s", **attributes), normal(rng, ROWS, DEPTH), weights
    x, w = (rng.integers(0, 256, shape, np.uint8) for shape in ((ROWS, DEPTH), (DEPTH, COLUMNS)))
    weights = {"s": np.float32(0.01), "z": np.uint8(3), "w": w, "wz": np.uint8(128 if kind == "bytes" else 0)}
    return node("QLinearMatMul", "x s z w s wz s z"), x, weights


@pytest.fixture
def assembly(rng, monkeypatch, capsys):
    def of(target, kind):
        def also_for_the_target(kernels, host, *rest):
            for step in generate_steps(kernels, target, *rest):
                with monkeypatch.context() as printing:
                    printing.setenv("SARDONYX_DEBUG", "4")
                    compile_module(f"{step.text}\n; not compiled before: {rng.random()}", target)
            return generate_steps(kernels, host, *rest)

        monkeypatch.setattr(backend, "generate_steps", also_for_the_target)
        layer, x, weights = product(kind, rng)
        model = make_model([layer], {"x": x}, weights, domains={"com.microsoft": 1})
        session(model, precision="fast" if kind == "fast" else "exact").run(None, {"x": x})
        text = capsys.readouterr().err
        assert not re.search(r"^\s+(callq?|bl)\s", text, re.MULTILINE), "a library function is called"
        return text

    return of


def assert_stays_in_registers(text, instruction):
    """In the block that has most of them."""
    loop = max(
        re.split(r"^\S*BB\w+:|^\s+(?:j\w+|b\.\w+)\s", text, flags=re.MULTILINE), key=lambda x: x.count(instruction)
    )
    assert loop.count(instruction) >= 48
    assert not re.search(r"mm.*%rsp|%rsp.*mm|[qd]\d+, \[sp", loop), "a vector is spilled"
    assert not re.search(r"vmov\w+\s+%.mm\d+, %.mm|mov\s+v\d+\.16b", loop), "a vector is copied"
    return loop


@pytest.mark.parametrize(
    ("name", "kind", "instruction"),
    [
        *((name, "bytes", "vpdpbusd") for name in ("avx512vnni", "avxvnni")),
        *((name, kind, "vpdpwssd") for name in ("avx512vnni", "avxvnni") for kind in ("words", "fast")),
        ("avx512", "words", "vpmaddwd"),
        ("neondot", "bytes", "sdot"),
        ("neon", "words", "smlal"),
    ],
)
def test_inner_loop(assembly, name, kind, instruction):
    loop = assert_stays_in_registers(assembly(TARGETS[name], kind), instruction)
    assert instruction == "vpmaddwd" or "vpmaddwd" not in loop


@pytest.mark.parametrize(("name", "instruction"), [("avx512vnni", "vpdpbusd"), ("neondot", "sdot")])
def test_blocks(assembly, name, instruction):
    assert instruction in assembly(TARGETS[name], "blocks")


def test_the_rows_are_the_unsigned_operand(assembly):
    """That is Intel's second, which AT&T's order also puts in the middle."""
    loop = assert_stays_in_registers(assembly(TARGETS["avx512vnni"], "bytes"), "vpdpbusd")
    loaded_by = {}
    for instruction, operands in re.findall(r"^\s+(v\w+)\s+(.*)$", loop, re.MULTILINE):
        *sources, destination = operands.split(", ")
        if instruction == "vpdpbusd":
            assert loaded_by[sources[-1]] == "vpbroadcastd"
        loaded_by[destination] = instruction


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM assembles inline code only for the host")
def test_crossed_floats(assembly):
    assert assert_stays_in_registers(assembly(ZEN_5, "exact"), "vaddps").count("vfmadd231ps") >= 48
