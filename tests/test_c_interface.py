"""The executor, driven as a C program would: with raw pointers, and without the shim that Python calls it through."""

import ctypes
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, make_model, node, normal, session

from sardonyx.compiler.recorder import Recorder
from sardonyx.runtime.abi import INTERRUPTED, MAX_THREADS, Context, Header, Mailbox, PoolHeader, Step
from sardonyx.runtime.program import resolve
from sardonyx.runtime.system import pages
from sardonyx.runtime.system.library import Library

_POINTER = ctypes.c_void_p
_hosts = []  # Workers never end, so their code and their pool must stay.


def words(count):
    return pages.allocate(8 * int(count)).view(np.int64)


class Host:
    def __init__(self, segment):
        self.segment, self.table = segment, segment.table.copy()
        self.library = library = Library(
            [segment.executor[0], *segment.code.values()], ["prepare", "launch", *segment.code]
        )
        self.pool = words(MAX_THREADS * Mailbox.WORDS)
        self.table[Header.SHAPE_FUNCTION] = library.address(segment.shape_function)
        self.table[Header.PATCHES] = segment.patches.ctypes.data
        for step in range(self.table[Header.STEPS]):
            place = Header.WORDS + step * Step.WORDS + Step.KERNEL
            self.table[place] = library.address(segment.kernels[self.table[place]])
        _hosts.append(self)

    def prepare(self, sizes, threads):
        prepare = self.library.function("prepare", _POINTER, _POINTER, ctypes.c_int64)
        return prepare(self.table.ctypes.data, (ctypes.c_int64 * len(sizes))(*sizes), threads)

    def launch(self, *inputs):
        table, constants, threads = self.table, self.segment.constants, self.table[Header.THREADS]
        derived = table[table[Header.DERIVED] :]
        outputs = [np.empty([resolve(n, derived) for n in y.shape], y.dtype) for y in self.segment.outputs]
        context = words(Context.BASES + 1 + table[Header.ARRAYS] + len(constants))
        blocks = {
            Context.TABLE: table,
            Context.POOL: self.pool,
            Context.BASES: words(table[Header.ARENA_BYTES] // 8),
            Context.SCRATCH: words(threads * table[Header.SCRATCH_BYTES] // 8),
            Context.COUNTERS: words((threads + 1) * table[Header.COUNTER_ROW]),
        }
        for place, block in [*blocks.items(), *enumerate(constants, len(context) - len(constants))]:
            context[place] = block.ctypes.data
        arrays = (_POINTER * table[Header.ARRAYS])(*(x.ctypes.data for x in (*inputs, *outputs)))
        return self.library.function("launch", _POINTER, _POINTER)(context.ctypes.data, arrays), outputs


@pytest.fixture
def host_of(monkeypatch):
    def compiled(model, feed):
        programs, finish = [], Recorder.finish
        monkeypatch.setattr(Recorder, "finish", lambda *a, **k: (programs.append(finish(*a, **k)), programs[-1])[1])
        session(model).run(None, feed)
        return Host(programs[0].steps[-1])

    return compiled


@pytest.fixture
def layers(rng, host_of):
    feed, w = {"x": normal(rng, 300, 64)}, normal(rng, 64, 64) / 8
    nodes = [node("MatMul", "x w", "a"), node("Relu", "a", "b"), node("MatMul", "b w")]
    return host_of(make_model(nodes, feed, {"w": w}, free=(0,)), feed), w


def test_one_table_is_prepared_for_size_after_size(rng, layers):
    host, w = layers
    for rows, most, threads in (3000, 3, 3), (5, 3, 1), (3000, 1, 1), (1000, 2, 2):
        assert host.prepare([rows], most) and host.table[Header.THREADS] == threads
        stop, [y] = host.launch(x := normal(rng, rows, 64))
        assert stop == 0
        assert_close(y, np.maximum(x.astype(np.float64) @ w, 0) @ w)
    assert host.pool[PoolHeader.WORKERS] == 2


def test_workers_block_every_signal_but_faults(rng, layers):
    host, before = layers[0], set(Path("/proc/self/task").iterdir())
    host.prepare([3000], 2)
    host.launch(normal(rng, 3000, 64))
    [worker] = set(Path("/proc/self/task").iterdir()) - before

    def blocked(thread):
        return int(re.search(r"SigBlk:\s*(\w+)", Path(thread, "status").read_text())[1], 16)

    while not host.pool[Mailbox.WORDS + Mailbox.ASLEEP]:  # The C library blocks even faults while a thread starts.
        os.sched_yield()
    assert [n for n in range(1, 16) if not blocked(worker) >> (n - 1) & 1] == [4, 7, 8, 9, 11]
    assert blocked("/proc/thread-self") == 0


def test_a_failed_guard_and_a_failed_check_are_results(host_of):
    feed = {"x": np.arange(6, dtype=np.float32), "i": np.array([1, 2, 3]), "z": np.ones(3, np.float32)}
    host = host_of(make_model([node("Gather", "x i", "g"), node("Add", "g z")], feed, free=True), feed)
    assert not host.prepare([6, 3, 4], 1)
    assert host.prepare([6, 3, 3], 1)
    arrays = [feed["x"], np.array([1, 2, 9]), feed["z"]]
    stop, _ = host.launch(*(arrays[slot] for slot in host.segment.inputs))
    assert stop > 0 and "Gather" in host.segment.failures[stop - 1]


def test_the_hosts_callback_interrupts_a_run(host_of):
    nodes = [node("Mul", "a b", "c"), node("Sin", "c", "d"), node("ReduceSum", "d last")]
    feed = {"a": np.ones((512, 1), np.float32), "b": np.ones((1, 256), np.float32)}
    host, answers = host_of(make_model(nodes, feed, {"last": [1]}, free=True), feed), [0, 1]
    poll = ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER)(lambda _: answers.pop(0))
    host.pool[PoolHeader.POLL] = ctypes.cast(poll, _POINTER).value
    assert host.prepare([1 << 22, 1, 1, 1 << 15], 1)
    arrays = np.ones(1 << 22, np.float32), np.ones(1 << 15, np.float32)
    assert host.launch(*(arrays[slot] for slot in host.segment.inputs))[0] == INTERRUPTED and not answers


def test_only_the_shim_names_python(layers):
    assert [bool(re.search(rb"Py[A-Z]\w+_", code)) for code in layers[0].segment.executor] == [False, True]
