"""LLVM IR text in, object code out."""

import functools
import os
import sys
import threading

import llvmlite.binding as llvm

from .target import Target

_lock = threading.Lock()


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(feature if feature.startswith("-") else f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@functools.lru_cache(maxsize=1024)
def compile_module(text: str, target: Target) -> bytes:
    with _lock:
        machine = _machine(target)
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # The text is already vectorised, unrolled and hoisted, so a little cleaning does what -O3 would.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        if debug_level() >= 3:
            print(machine.emit_assembly(module.clone()) if debug_level() >= 4 else text, file=sys.stderr)
        code: bytes = machine.emit_object(module)
        module.close()
        return code


def debug_level() -> int:
    """`SARDONYX_DEBUG`: 1 prints compile times, 2 each kernel, 3 its LLVM IR, 4 its assembly."""
    return int(os.environ.get("SARDONYX_DEBUG") or 0)
