"""Make `import onnxruntime` give Sardonyx."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from .api.type_helper import TypeHelper

ONNXRUNTIME_VERSION = "1.32.0"  # Sardonyx follows the interface of this release.


def _from_backend(name: str) -> Any:
    """The backend imports onnx, so it must not load for tools that probe every module for names like `__file__`."""
    if name.startswith("__") and name != "__all__":
        raise AttributeError(f"module 'onnxruntime.backend' has no attribute {name!r}")
    return getattr(importlib.import_module("sardonyx.backend"), name)


def alias_onnxruntime() -> None:
    """The alias lasts for the rest of this process. Nothing on disk changes, and a second call does nothing."""
    present = sys.modules.get("onnxruntime")
    if hasattr(present, "__sardonyx_version__"):
        return
    if present is not None:
        raise RuntimeError(
            "the real onnxruntime has already been imported, so some code may be holding it: "
            "call sardonyx.alias_onnxruntime() before any import of it, or start with `sardonyx exec`"
        )
    sardonyx = importlib.import_module("sardonyx")
    # Only `getattr` resolves a lazy import.
    public = {name: getattr(sardonyx, name) for name in sardonyx.__all__ if name in vars(sardonyx)}
    public["__getattr__"] = sardonyx.__getattr__
    versions = {"__version__": ONNXRUNTIME_VERSION, "__sardonyx_version__": sardonyx.__version__}
    extras = {"__all__": sardonyx.__all__, "__file__": sardonyx.__file__}
    modules: dict[str, Mapping[str, Any]] = {
        "": {**public, **versions, **extras, "get_version_string": lambda: ONNXRUNTIME_VERSION},
        ".backend": {"__getattr__": _from_backend},
        ".capi": {},
        ".capi._pybind_state": public,
        ".capi.onnxruntime_inference_collection": public,
        ".capi.onnxruntime_pybind11_state": public,
        ".transformers": {},
        ".transformers.io_binding_helper": {"TypeHelper": TypeHelper},
    }
    for suffix, contents in modules.items():
        # A package with an empty search path cannot reach the real distribution's submodules.
        name = f"onnxruntime{suffix}"
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
