"""Packages that only some commands need."""

import importlib
from typing import Any

from ..errors import Fail


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Fail(f"{purpose} needs {module.partition('.')[0]}: install Sardonyx with its [{extra}] extra") from error
