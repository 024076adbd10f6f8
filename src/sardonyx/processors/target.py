"""The processors that code can be generated for. Tile and block sizes follow from these few numbers."""

import ctypes
import functools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm

from ..errors import InvalidArgument
from .costs import FAMILIES, Costs


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    lanes: int  # A vector register holds this many float32 values.
    registers: int
    pair_speed: float = 1  # Products of int16 are this many times as fast as those of float32.
    byte_dot: Literal["", "unsigned", "signed"] = ""  # One instruction multiplies four such bytes by four signed ones.
    cpu: str = "generic"  # LLVM schedules instructions for the model of this name.
    l2_bytes: int = 512 << 10
    costs: Costs = FAMILIES["x86_64"]

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def converts_float16(self) -> bool:
        return self.architecture != "x86_64" or self.has("f16c")

    @property
    def triple(self) -> str:
        return (
            llvm.get_process_triple()
            if self.architecture == _host_architecture()
            else f"{self.architecture}-unknown-linux-gnu"
        )


_AVX2 = ("sse4.2", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20

# The best come first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32, pair_speed=2, byte_dot="unsigned"),
        Target("avx512", "x86_64", _AVX512, lanes=16, registers=32, pair_speed=1),
        Target("avxvnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8, registers=16, pair_speed=2, byte_dot="unsigned"),
        Target("avx2", "x86_64", _AVX2, lanes=8, registers=16, pair_speed=1.55),
        Target("sse4", "x86_64", ("sse4.2",), lanes=4, registers=16, pair_speed=2),
        Target("neondot", "aarch64", ("dotprod",), 4, 32, pair_speed=0.5, byte_dot="signed", costs=FAMILIES["aarch64"]),
        Target("neon", "aarch64", (), lanes=4, registers=32, pair_speed=0.5, costs=FAMILIES["aarch64"]),
    )
}


def _host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def host_targets() -> dict[str, Target]:
    """Lists the targets that this processor can run, best first. The best uses every feature that it has."""
    targets = [target for target in TARGETS.values() if target.architecture == _host_architecture()]
    is_x86 = _host_architecture() == "x86_64"
    present = llvm.get_host_cpu_features() if is_x86 else {"dotprod": _has_arm_dot()}
    targets = [replace(target, l2_bytes=_l2_bytes()) for target in targets if all(map(present.get, target.features))]
    if targets and is_x86:
        flags = tuple(name if on else f"-{name}" for name, on in sorted(present.items()))
        cpu = llvm.get_host_cpu_name()
        targets[0] = replace(targets[0], cpu=cpu, features=flags, costs=FAMILIES.get(cpu, targets[0].costs))
    return {target.name: target for target in targets}


def _has_arm_dot() -> bool:
    """Asks the system, since LLVM does not report it. Every Arm processor that runs macOS has it."""
    if platform.system() != "Linux":
        return platform.system() == "Darwin"
    return bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)


def _l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
    except OSError:
        return Target.l2_bytes
    return min(int(size.strip().rstrip("K")) << 10, 2 << 20)


def current_target() -> Target:
    """Returns the target that `SARDONYX_TARGET` names, or else the best."""
    available = host_targets()
    name = os.environ.get("SARDONYX_TARGET") or next(iter(available), platform.machine())
    if name not in available:
        raise InvalidArgument(
            f"this processor cannot run the target {name!r}: SARDONYX_TARGET may be one of {list(available)}"
        )
    return available[name]
