"""Compiles LLVM IR text to object code."""

import collections
import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import threading

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ..processors.target import Target
from ..runtime.pool import default_threads
from ..runtime.system.locks import Lock, hold_during_fork

_REMEMBERED = 512  # This many compiled functions are kept for later segments and variants.
_lock = Lock()

# Each worker thread has a lock and a toolchain of its own. Python cannot keep more than a few busy.
_worker_locks = [threading.RLock() for _ in range(3)]
# A fork must find LLVM's own locks free. These are taken before llvmlite's older lock.
hold_during_fork(*_worker_locks)

type Toolchain = tuple[llvm.TargetMachine, llvm.ModulePassManager, llvm.PipelineTuningOptions, str]


@functools.cache
def _toolchain(target: Target, worker: int) -> Toolchain:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(feature if feature.startswith("-") else f"+{feature}" for feature in target.features)
    if target.byte_dot and target.architecture == "x86_64":
        features += ",+fast-dpwssd"  # LLVM would otherwise split vpdpwssd, to cut a latency that tiles hide.
    kind = llvm.Target.from_triple(target.triple)
    machine = kind.create_target_machine(target.cpu, features, opt=2, reloc="pic", codemodel="small")
    # The text is already vectorised, unrolled and hoisted, so a little cleaning does what -O3 would.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    return machine, passes, llvm.create_pipeline_tuning_options(2), header


_recent: collections.OrderedDict[tuple[bytes, Target], bytes] = collections.OrderedDict()


def _emit(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """Do `machine.emit_object` without llvmlite's process-wide lock, which separate LLVM contexts do not need."""
    with ffi.OutputString() as error:
        if not (code := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


def compile_module(text: str, target: Target, worker: int = 0) -> bytes:
    key = hashlib.sha256(text.encode()).digest(), target
    if code := _recent.get(key):
        return code
    with _worker_locks[worker]:
        machine, passes, tuning, header = _toolchain(target, worker)
        with llvm.parse_assembly(header + text, llvm.create_context()) as module:
            module.verify()
            passes.run(module, llvm.create_pass_builder(machine, tuning))
            if debug_level() >= 3:
                print(machine.emit_assembly(module.clone()) if debug_level() >= 4 else text, file=sys.stderr)
            code = _emit(machine, module)
    with _lock:
        _recent[key] = code
        if len(_recent) > _REMEMBERED:
            _recent.popitem(last=False)
    return code


class Compiler:
    """Compiles functions on other threads while Python writes the next ones, and at the end on the caller's too."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._texts: dict[str, str] = {}
        self._waiting: collections.deque[str] = collections.deque()
        self._done: dict[str, bytes] = {}
        self._workers = range(1, min(default_threads(), len(_worker_locks)))
        self._helpers: dict[int, threading.Thread] = {}

    def add(self, text: str) -> str:
        """Queue a function that `text` calls `unnamed`, and return its name: a hash, so that equal functions merge."""
        name = "k" + hashlib.sha256(text.encode()).hexdigest()[:24]
        if name not in self._texts:
            self._texts[name] = text.replace("@unnamed(", f"@{name}(", 1)
            self._waiting.append(name)
            idle = [n for n in self._workers if n not in self._helpers or not self._helpers[n].is_alive()]
            if idle and len(self._waiting) > 1:
                self._helpers[idle[0]] = threading.Thread(target=self._work, args=idle[:1], name="sardonyx-llvm")
                self._helpers[idle[0]].start()
        return name

    def _work(self, worker: int) -> None:
        # An empty queue ends the loop. So does an error, which `finish` meets again on the caller's thread.
        with contextlib.suppress(IndexError, RuntimeError):
            while True:
                name = self._waiting.popleft()
                self._done[name] = compile_module(self._texts[name], self.target, worker)

    def finish(self) -> dict[str, bytes]:
        """Returns each function's object code, by name."""
        self._work(0)
        for helper in self._helpers.values():
            helper.join()
        return {name: self._done.get(name) or compile_module(text, self.target) for name, text in self._texts.items()}


def debug_level() -> int:
    """Returns `SARDONYX_DEBUG`. Level 1 prints compile times, 2 each kernel, 3 its LLVM IR and 4 its assembly."""
    return int(os.environ.get("SARDONYX_DEBUG") or 0)
