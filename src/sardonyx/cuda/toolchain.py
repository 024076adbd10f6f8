"""Triton source in, cubins out. It needs no card."""

import collections
import importlib.util
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ..errors import EPFail
from ..llvm.toolchain import debug_level
from ..runtime.pool import default_threads
from ..runtime.program import DeviceKernel
from ..runtime.system.locks import Lock
from .kernels.source import Source

_REMEMBERED = 1024  # This many kernels are kept for the next segment or variant.
_lock = Lock()
_recent: collections.OrderedDict[tuple[Source, int], DeviceKernel] = collections.OrderedDict()


def compile_kernels(sources: Iterable[Source], capability: int) -> dict[Source, DeviceKernel]:
    import triton

    with _lock:
        wanted = list(dict.fromkeys(sources))
        new = [source for source in wanted if (source, capability) not in _recent]
        # Triton reads source from files, and keeps a cache of its own with no bound. Ours holds the results.
        with tempfile.TemporaryDirectory(prefix="sardonyx") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            with ThreadPoolExecutor(default_threads(), "sardonyx-triton") as pool:
                paths = [Path(folder, f"kernel{n}.py") for n in range(len(new))]
                compiled = pool.map(compile_kernel, new, [capability] * len(new), paths)  # An error cancels the rest.
                _recent.update(((source, capability), kernel) for source, kernel in zip(new, compiled, strict=True))
        kernels = {source: _recent[source, capability] for source in wanted}
        while len(_recent) > _REMEMBERED:
            _recent.popitem(last=False)
        return kernels


def compile_kernel(source: Source, capability: int, path: Path) -> DeviceKernel:
    import triton
    from triton.backends.compiler import GPUTarget

    if debug_level() >= 3:
        print(source.text, file=sys.stderr)
    path.write_text(source.text)
    spec = importlib.util.spec_from_file_location("sardonyx_kernel", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    aligned = {(n,): [["tt.divisibility", 16]] for n, (_, kind) in enumerate(source.signature) if kind[0] == "*"}
    # Values that the plan stores are passed on in registers. Fused into a later sum, one would differ from itself.
    exactly = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    options = {"num_warps": source.warps, "num_stages": source.stages, **exactly}
    try:
        function = triton.compiler.ASTSource(module.kernel, dict(source.signature), attrs=aligned)
        compiled = triton.compile(function, GPUTarget("cuda", capability, 32), options)
    except (triton.TritonError, RuntimeError) as error:
        raise EPFail(f"Triton could not compile a kernel: {error}") from error
    facts = compiled.metadata
    assert not facts.global_scratch_size and not facts.profile_scratch_size and facts.num_ctas == 1
    return DeviceKernel(np.frombuffer(compiled.kernel, np.uint8), 32 * facts.num_warps, facts.shared)
