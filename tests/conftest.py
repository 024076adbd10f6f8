import ctypes
import itertools
import mmap
import os
import zlib
from dataclasses import replace

import numpy as np
import pytest

from sardonyx.processors import target as targets
from sardonyx.runtime.outputs import OutputMemory
from sardonyx.runtime.system import pages
from sardonyx.session import feeds

# Tests must compile what they test, and so must their subprocesses.
os.environ["SARDONYX_CACHE"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A run that exists to execute one target's instructions names it here.
REQUIRED_TARGET = os.environ.get("SARDONYX_TEST_TARGET")


def pytest_sessionstart():
    if REQUIRED_TARGET and (found := targets.current_target().name) != REQUIRED_TARGET:
        raise pytest.UsageError(f"these tests must run {REQUIRED_TARGET} code, but the target is {found}")


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(params=["avx512", "avx2", "neon"])
def target(request, monkeypatch):
    """Each target. For one that the host cannot run, LLVM maps its lanes and tiles onto the host's instructions."""
    available = targets.host_targets()
    if request.param in available:
        monkeypatch.setenv("SARDONYX_TARGET", request.param)
    elif REQUIRED_TARGET:
        pytest.fail(f"this processor cannot run {request.param} code")
    else:
        plain = targets.TARGETS[next(name for name in ("avx2", "sse4", "neon") if name in available)]
        stand_in = replace(targets.TARGETS[request.param], architecture=plain.architecture, features=plain.features)
        monkeypatch.setattr(targets, "current_target", lambda: stand_in)


def _between_guards(size, at_end):
    """Bytes that touch an unreadable page on one side."""
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    region = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for offset in 0, mmap.PAGESIZE + inner:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(region.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - size if at_end else 0)
    return region[start : start + size]


@pytest.fixture
def guard_pages(monkeypatch, rng):
    """A stray read or write of an input, output, weight, arena or scratch kills the test's process."""
    sides = itertools.cycle(rng.random(101) < 0.75)

    def array(shape, dtype):
        dtype = np.dtype(dtype)
        return _between_guards(int(np.prod(shape)) * dtype.itemsize, next(sides)).view(dtype).reshape(shape)

    def output(shape, dtype):
        result = array(shape, dtype)
        result.reshape(-1).view(np.uint8)[:] = 0xFF  # NaN shows where nothing was written
        return result

    def copied(given):
        if given.dtype == object:
            return given
        result = array(given.shape, given.dtype)
        result[...] = given
        return result

    monkeypatch.setattr(pages, "allocate", lambda size: _between_guards(size, next(sides)))
    monkeypatch.setattr(pages, "new_array", output)
    monkeypatch.setattr(OutputMemory, "new_array", lambda _, shape, dtype: output(shape, dtype))
    monkeypatch.setattr(pages.Heap, "zeros", lambda _, shape, dtype: array(shape, dtype))
    monkeypatch.setattr(feeds, "for_native_code", copied)
