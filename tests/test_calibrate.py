"""The calibration command prints a usable record. What it measures depends on the machine, and is not tested."""

import math
import subprocess
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path

from bench.calibrate import search
from sardonyx.processors.costs import Costs
from sardonyx.processors.target import current_target

WITHOUT_PEERS = """
import runpy, sys
sys.modules["onnxruntime"] = sys.modules["openvino"] = None
from bench.calibrate import hardware
hardware._BEYOND_CACHES = hardware._LEAST_READ = 1 << 20
runpy.run_module("bench", run_name="__main__")
"""


def test_it_prints_a_row_for_each_field_and_an_entry_that_evaluates():
    command = [sys.executable, "-c", WITHOUT_PEERS, "calibrate", "--quick", "--rounds=2", "--threads=2"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    _, table, entry = output.split("\n\n")
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    [(name, costs)] = eval(f"{{{entry}}}", {"Costs": Costs}).items()

    assert name in (current_target().cpu, current_target().architecture)
    assert isinstance(costs, Costs)
    assert len(rows) == len(fields(Costs))
    printed = {field: measured or current for field, current, measured, _ in rows}
    assert printed == {field: str(value) for field, value in asdict(costs).items()}
    assert all(0 <= value < math.inf for value in asdict(costs).values())


def test_the_search_keeps_only_a_win_that_beats_the_noise_twice(monkeypatch):
    # The first field wins twice, the second only once, and the others stay within the noise.
    races, holders = iter([([0, 0.1], 0.02), ([0.1], 0.02), ([0.1, 0], 0.02), ([0.01], 0.02)]), []

    def race(holder, rivals, *_):
        holders.append(holder.costs)
        return next(races, ([0.01] * len(rivals), 0.02))

    monkeypatch.setattr(search, "_race", race)
    monkeypatch.setattr(search, "_LAYERS", dict.fromkeys(search._LAYERS, object))
    target = replace(current_target(), costs=Costs())
    found = {field: value for field, value, _ in search.improve(target, 1, 1, 2)}
    changed = {field: value for field, value in found.items() if value != getattr(target.costs, field)}
    assert changed == {"prefetch_level": 3}
    assert holders[-1].prefetch_level == 3
