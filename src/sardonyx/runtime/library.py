"""Load object code into this process."""

import functools
import itertools
from collections.abc import Iterable

import llvmlite.binding as llvm

_names = itertools.count()


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


class Library:
    """Loaded code, which is unloaded with this object."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_linker(), f"sardonyx{next(_names)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])
