"""Load object code into this process."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable

import llvmlite.binding as llvm

from .locks import hold_during_fork

_names = itertools.count()
_LIBRARIES_PER_LINKER = 16

# A fork in the middle of another thread's call would leave LLVM locked and half changed in the child.
hold_during_fork(llvm.ffi.lib._lock._lock)


@functools.lru_cache(maxsize=1)
def _linker(batch: int) -> llvm.LLJIT:
    """A linker keeps some kilobytes for each library that it ever loaded, so each serves only a batch of them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants separately, and aborts if they land over 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Loaded code, which is unloaded with this object."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        number = next(_names)
        self._linker = _linker(number // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(self._linker, f"sardonyx{number}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def function(self, name: str, *parameters: type) -> Callable[..., int]:
        """Returns a function with an int64 result, which runs without the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)(self.address(name))
