"""LLVM IR text in, object code out."""

import collections
import contextlib
import functools
import hashlib
import os
import sys
import threading

import llvmlite.binding as llvm

from ..runtime.locks import Lock
from .target import Target

_REMEMBERED = 512  # functions, for the next stretch or variant
_lock = Lock()


@functools.cache
def _toolchain(target: Target) -> tuple[llvm.TargetMachine, llvm.ModulePassManager, llvm.PipelineTuningOptions, str]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(feature if feature.startswith("-") else f"+{feature}" for feature in target.features)
    kind = llvm.Target.from_triple(target.triple)
    machine = kind.create_target_machine(target.cpu, features, opt=2, reloc="pic", codemodel="small")
    # The text is already vectorised, unrolled and hoisted, so a little cleaning does what -O3 would.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    return machine, passes, llvm.create_pipeline_tuning_options(2), header


_recent: collections.OrderedDict[tuple[bytes, Target], bytes] = collections.OrderedDict()


def compile_module(text: str, target: Target) -> bytes:
    key = hashlib.sha256(text.encode()).digest(), target
    with _lock:
        if key not in _recent:
            machine, passes, tuning, header = _toolchain(target)
            with llvm.parse_assembly(header + text, llvm.create_context()) as module:
                module.verify()
                passes.run(module, llvm.create_pass_builder(machine, tuning))
                if debug_level() >= 3:
                    print(machine.emit_assembly(module.clone()) if debug_level() >= 4 else text, file=sys.stderr)
                _recent[key] = machine.emit_object(module)
            if len(_recent) > _REMEMBERED:
                _recent.popitem(last=False)
        return _recent[key]


class Compiler:
    """Compiles functions on another thread, so that LLVM works on one while Python writes the next."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._texts: dict[str, str] = {}
        self._waiting: collections.deque[str] = collections.deque()
        self._done: dict[str, bytes] = {}
        self._helper: threading.Thread | None = None

    def add(self, text: str) -> str:
        """The name of a function that `text` calls `unnamed`. Names follow from the text, so equal ones are one."""
        name = "k" + hashlib.sha256(text.encode()).hexdigest()[:24]
        if name not in self._texts:
            self._texts[name] = text.replace("@unnamed(", f"@{name}(", 1)
            self._waiting.append(name)
            if len(self._waiting) > 3 and not (self._helper and self._helper.is_alive()):
                self._helper = threading.Thread(target=self._work, name="sardonyx-llvm")
                self._helper.start()
        return name

    def _work(self) -> None:
        with contextlib.suppress(RuntimeError):  # `finish` meets the same error, where the caller sees it
            while self._waiting:
                name = self._waiting.popleft()
                self._done[name] = compile_module(self._texts[name], self._target)

    def finish(self) -> dict[str, bytes]:
        """Each function's object code."""
        if self._helper:
            self._helper.join()
        return {name: self._done.get(name) or compile_module(text, self._target) for name, text in self._texts.items()}


def debug_level() -> int:
    """`SARDONYX_DEBUG`: 1 prints compile times, 2 each kernel, 3 its LLVM IR, 4 its assembly."""
    return int(os.environ.get("SARDONYX_DEBUG") or 0)
