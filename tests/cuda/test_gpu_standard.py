"""The onnx package's operator cases: all on a card, and every `GPU_CASE_STEP`th in the interpreter."""

import os

import pytest
from providers import on_gpu
from standard.test_node_cases import CASES, EXCUSED, assert_same, plain

NAMES = [name for name in CASES if name not in EXCUSED and "_expanded" not in name]


def check(name):
    case = CASES[name]
    gpu = on_gpu(case.model)
    for inputs, outputs in case.data_sets:
        feed = dict(zip((port.name for port in gpu.get_inputs()), plain(list(inputs)), strict=True))
        assert_same(gpu.run(None, feed), plain(list(outputs)), case.rtol, case.atol)


@pytest.mark.parametrize("name", NAMES[:: int(os.environ.get("GPU_CASE_STEP", 24))])
def test_in_the_interpreter(simulated, name):
    check(name)


@pytest.mark.parametrize("part", range(32))
def test_on_a_card(real, part):
    for name in NAMES[part::32]:
        print(name)
        check(name)
