"""The processors that code can be generated for. Tile and block sizes follow from these few numbers."""

import functools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

from ..errors import InvalidArgument

SHARED_CACHE_BYTES = 4 << 20  # what a kernel can count on keeping in the last-level cache


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    lanes: int  # float32 values in a vector register
    registers: int
    cpu: str = "generic"  # LLVM's name for the model to schedule for
    l2_bytes: int = 512 << 10

    @property
    def triple(self) -> str:
        return (
            llvm.get_process_triple()
            if self.architecture == _host_architecture()
            else f"{self.architecture}-unknown-linux-gnu"
        )


_AVX2 = ("avx2", "fma", "f16c", "bmi2")

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq"), lanes=16, registers=32),
        Target("avx2", "x86_64", _AVX2, lanes=8, registers=16),
        Target("sse4", "x86_64", ("sse4.2",), lanes=4, registers=16),
        Target("neon", "aarch64", (), lanes=4, registers=32),
    )
}


def _host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that this processor can run, best first. The best uses every feature that it has."""
    targets = [target for target in TARGETS.values() if target.architecture == _host_architecture()]
    present = llvm.get_host_cpu_features() if _host_architecture() == "x86_64" else {}
    targets = [replace(target, l2_bytes=_l2_bytes()) for target in targets if all(map(present.get, target.features))]
    if targets and present:
        flags = tuple(name if on else f"-{name}" for name, on in sorted(present.items()))
        targets[0] = replace(targets[0], cpu=llvm.get_host_cpu_name(), features=flags)
    return {target.name: target for target in targets}


def _l2_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return min(int(size.read_text().strip().rstrip("K")) << 10, 2 << 20) if size.exists() else Target.l2_bytes


def current_target() -> Target:
    """The one that `SARDONYX_TARGET` names, or else the best."""
    available = host_targets()
    name = os.environ.get("SARDONYX_TARGET") or next(iter(available), platform.machine())
    if name not in available:
        raise InvalidArgument(
            f"this processor cannot run the target {name!r}: SARDONYX_TARGET may be one of {list(available)}"
        )
    return available[name]
