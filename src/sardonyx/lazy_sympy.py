"""Keep onnx-ir from importing sympy until it is used, since that import is slow and Sardonyx never needs it.

Two of onnx-ir's modules get a proxy from their `import sympy`. It never enters `sys.modules`, so no one else sees it.
"""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, override

_IMPORTERS = "onnx_ir._core", "onnx_ir._symbolic_shapes"
_FUNCTIONS = "Max", "Min", "Mod", "floor", "sqrt"  # onnx-ir puts these in a table on import, and only ever calls them.


class _Proxy:
    def __getattr__(self, name: str) -> Any:
        if name in _FUNCTIONS:
            return lambda *args, **kwargs: getattr(importlib.import_module("sympy"), name)(*args, **kwargs)
        return getattr(importlib.import_module("sympy"), name)


def _import(name: str, namespace: dict[str, Any], *rest: Any) -> Any:
    namespace["__builtins__"] = vars(builtins)  # The functions that the module goes on to define get the real ones.
    return _Proxy() if name == "sympy" else builtins.__import__(name, namespace, *rest)


class _Loader(SourceFileLoader):
    @override
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _IMPORTERS and (spec := PathFinder.find_spec(name, path)) and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
            return spec
        return None


sys.meta_path.insert(0, _Finder())
