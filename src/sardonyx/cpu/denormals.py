"""The floating-point mode. Many x86 processors multiply a denormal very slowly, so large sums read it as zero."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..llvm.builder import Function, Pointer
from ..llvm.values import Value
from ..symbolic.dtypes import F32, I64, U32
from ..symbolic.expr import Expr, walk

_DEFAULT, _READ_AS_ZERO, _WRITE_AS_ZERO = 0x1F80, 0x40, 0x8000  # These are bits of x86's MXCSR.


@contextmanager
def _x86_mode(k: Function, kept: int, added: Value) -> Iterator[None]:
    saved, mode = k.local(1, U32), k.local(1, U32)
    k.call("llvm.x86.sse.stmxcsr", None, 1, saved.address())
    mode.store(saved.load() & kept | added)
    k.call("llvm.x86.sse.ldmxcsr", None, 1, mode.address())
    yield
    k.call("llvm.x86.sse.ldmxcsr", None, 1, saved.address())


@contextmanager
def floating_point_mode(k: Function, flush: Value) -> Iterator[None]:
    """Round to nearest with every exception masked, and give the thread its own mode back afterwards."""
    if k.target.architecture == "x86_64":
        with _x86_mode(k, 0, flush.choose(k.const(_DEFAULT | _READ_AS_ZERO | _WRITE_AS_ZERO, U32), _DEFAULT)):
            yield
    else:
        mode = k.call("llvm.aarch64.get.fpcr", I64, 1)
        k.call("llvm.aarch64.set.fpcr", None, 1, flush.choose(k.const(1 << 24), 0))
        yield
        k.call("llvm.aarch64.set.fpcr", None, 1, mode)


@contextmanager
def ignoring_denormals(k: Function, wanted: bool) -> Iterator[None]:
    """If `wanted`, the code inside reads them as zero. Values leave it through memory or `fenced`."""
    if wanted:
        with _x86_mode(k, 0xFFFF, k.const(_READ_AS_ZERO, U32)):
            yield
    else:
        yield


def fenced(x: Value) -> Value:
    """Returns `x` in a form that LLVM cannot use any earlier than here, since LLVM knows nothing of the mode."""
    slot = Pointer(x.function.stack_bytes(x.width * x.dtype.itemsize), x.dtype)
    slot.store(x)
    return x.function.effect(f"load volatile {x.type}, {slot.address()}, align 1", x.dtype, x.width)


def is_blind(epilogue: Expr) -> bool:
    """Says whether the mode cannot change an epilogue, because it only clips the sum to ordinary numbers."""
    tiny = np.finfo(F32).tiny
    return all(
        node.op in ("total", "min", "max") or (node.op == "const" and not 0 < abs(node.detail) < tiny)
        for node in walk(epilogue)
    )
