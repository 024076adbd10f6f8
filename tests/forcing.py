"""Make the compiler take a schedule whatever it costs, so that small cases reach each."""

from dataclasses import replace

import pytest

from sardonyx.cpu import scheduling
from sardonyx.cpu.gemm.microkernels.split_depth import SplitDepth
from sardonyx.cpu.gemm.tile import Microkernel
from sardonyx.cpu.schedules import WinogradSchedule
from sardonyx.cpu.scheduling import gemm, winograd
from sardonyx.cpu.scheduling.tiles import choose_tile
from sardonyx.processors import target as targets

# Each has other dot products. The rest share the code of one of these.
with_each_dot = pytest.mark.parametrize("target", ["avx512vnni", "avx2", "neondot", "neon"], indirect=True)


def force_schedules(monkeypatch, kind, **fields):
    """Every schedule of that kind takes these fields."""
    choose = scheduling.choose

    def changed(*arguments, **keywords):
        schedule = choose(*arguments, **keywords)
        return replace(schedule, **fields) if isinstance(schedule, kind) else schedule

    monkeypatch.setattr(scheduling, "choose", changed)


def force_costs(monkeypatch, **costs):
    target = targets.current_target()
    monkeypatch.setattr(targets, "current_target", lambda: replace(target, costs=replace(target.costs, **costs)))


def force_winograd(monkeypatch, number, block, kind=Microkernel, members=1, expands=False):
    """One of the algorithms, in separate stages or with so many register tiles to a task."""

    def choose(request, _direct):
        kernel, target = request.kernel, request.target
        if not request.optimizing:
            return None
        found = [
            pair for pair in winograd.candidates(kernel, kernel.window, target, request.fast) if type(pair[1]) is kind
        ]
        transforms, microkernel = found[number % len(found)]
        tile = choose_tile(target, microkernel, 24, kernel.columns, True)
        fields = {"block": block and block * tile.rows, "members": members, "expands": expands}
        return winograd.completed(request, WinogradSchedule(algorithm="", transforms=transforms, tile=tile, **fields))

    monkeypatch.setattr(winograd, "choose", choose)


def force_direct(monkeypatch):
    monkeypatch.setattr(winograd, "choose", lambda *_: None)


def force_microkernel(monkeypatch, is_wanted):
    """The fastest of those on offer that are wanted, or else the baseline, and no Winograd."""

    def cycles(_kernel, microkernel, _target):
        return 1 / microkernel.speed if is_wanted(microkernel) else 3 if microkernel.is_baseline else 4

    monkeypatch.setattr(gemm, "cycles", cycles)
    force_direct(monkeypatch)


def force_microkernels(monkeypatch):
    """Any that encodes floats, where it may be used."""
    force_microkernel(monkeypatch, lambda microkernel: type(microkernel) not in (Microkernel, SplitDepth))


def force_depth_split(monkeypatch, together):
    """Where the target has that many lanes."""
    force_microkernel(
        monkeypatch, lambda microkernel: type(microkernel) is SplitDepth and microkernel.together == together
    )


def force_encoding(monkeypatch, apart):
    monkeypatch.setattr(gemm, "pays_to_encode_once", lambda *_: apart)
