"""Make the generator take an algorithm whatever it costs, so that small cases reach each."""

import numpy as np
import pytest

from sardonyx.cpu.gemm import encoding
from sardonyx.cpu.gemm.microkernels import choice
from sardonyx.cpu.gemm.tile import Microkernel, choose_tile
from sardonyx.cpu.gemm.winograd import choice as winograd_choice

# Each with other dot products. The rest share the code of one of these.
with_each_dot = pytest.mark.parametrize("target", ["avx512vnni", "avx2", "neondot", "neon"], indirect=True)


def force_winograd(monkeypatch, number, block, kind=Microkernel, members=1, expands=False):
    """One of the algorithms, in separate stages or with so many register tiles to a task."""

    def choose(kernel, _form, target, fast, examined):
        found = winograd_choice.candidates(kernel, kernel.window, target, fast)
        found = [(transforms, microkernel) for transforms, microkernel in found if type(microkernel) is kind]
        transforms, microkernel = found[number % len(found)]
        tile = choose_tile(target, microkernel, 24, kernel.columns, True)
        choice = winograd_choice.Choice(transforms, tile, block and block * tile.rows, members, expands)
        if kernel.runs[0].dtype != np.float32:
            return choice
        return winograd_choice.conditioned(choice, examined()) if microkernel.fitted(examined) else None

    monkeypatch.setattr(winograd_choice, "choose", choose)


def force_microkernels(monkeypatch):
    """Any form that encodes floats, where it may be used, and no Winograd."""
    monkeypatch.setattr(choice, "depth_splits", lambda *_: [])
    monkeypatch.setattr(
        choice,
        "cycles",
        lambda _kernel, microkernel, _target: 2 if type(microkernel) is Microkernel else 1 / microkernel.speed,
    )
    monkeypatch.setattr(winograd_choice, "choose", lambda *_: None)


def force_depth_split(monkeypatch, together):
    """Where the target has that many lanes."""
    monkeypatch.setattr(choice, "cycles", lambda _kernel, microkernel, _target: 2 - (microkernel.together == together))
    monkeypatch.setattr(winograd_choice, "choose", lambda *_: None)


def force_encoding(monkeypatch, apart):
    monkeypatch.setattr(encoding, "pays_apart", lambda *_: apart)
