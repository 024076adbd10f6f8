"""The only native code that knows of CPython. It passes NumPy arrays to the executor, and lets Ctrl-C end a run."""

import functools

from ..llvm import system
from ..llvm.builder import Function, Pointer
from ..llvm.toolchain import compile_module
from ..llvm.values import POINTER
from ..processors.target import Target
from ..runtime.abi import Context, Header, PoolHeader
from ..symbolic.dtypes import I32, I64
from .executor import baseline, follow

# CPython keeps a tuple's items, and NumPy an array's data pointer, straight after their headers.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__ // 8, object.__basicsize__ // 8


@functools.cache
def shim_code(target: Target) -> bytes:
    """Returns object code with `launch_tuple(context, arrays)`, and `check_signals(context)` as the pool's callback."""
    return compile_module(_launch_tuple(baseline(target)) + "\n" + _check_signals(baseline(target)), baseline(target))


def _launch_tuple(target: Target) -> str:
    k = Function(target, [POINTER, POINTER])
    context, arrays = (Pointer(parameter, I64) for parameter in k.parameters)
    addresses = context + Context.BASES + 1  # The launch would copy them here anyway.
    for i in k.loop(0, k.bind((follow(context + Context.TABLE) + Header.ARRAYS).load())):
        (addresses + i).store((follow(arrays + _TUPLE_ITEMS + i) + _ARRAY_DATA).load())
    return k.module("launch_tuple", k.call("launch", I64, 1, context.base, addresses.address()))


def _check_signals(target: Target) -> str:
    """Python runs signal handlers only on its main thread. What one raises is left in the context."""
    k = Function(target, [POINTER])
    context = Pointer(k.parameters[0], I64)
    with k.when(system.thread_id(k).equals((follow(context + Context.POOL) + PoolHeader.HOST).load())):
        gil = k.call("PyGILState_Ensure", I32, 1)
        with k.when(k.call("PyErr_CheckSignals", I32, 1) < 0):
            (context + Context.HOST).store(k.call("PyErr_GetRaisedException", I64, 1))
        k.call("PyGILState_Release", None, 1, gil)
    return k.module("check_signals", (context + Context.HOST).load())
