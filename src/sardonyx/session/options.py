"""Options for sessions and runs, named as in ONNX Runtime."""

from __future__ import annotations

import copy
import operator
import os
import sys
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any, override

import numpy as np

from ..errors import InvalidArgument, Unsupported
from ..runtime.cancellation import Cancellation
from .environment import is_logged
from .values import OrtValue

if TYPE_CHECKING:
    from ..ops.registry import CustomOperator
    from ..rewrites import Transformer

PRECISIONS = "exact", "fast"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """Each option keeps the type of its default, so that a mistake shows where it is made."""

    __slots__ = ()
    logid: str
    log_severity_level: int
    config: dict[str, str]

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        default = getattr(getattr(self, "__dataclass_fields__", {}).get(name), "default", None)
        try:
            if isinstance(default, bool) and isinstance(value, float | np.floating | np.bool_ | None):
                value = bool(value)
            elif isinstance(default, int):
                value = type(default)(value if isinstance(value, np.bool_) else operator.index(value))
            elif isinstance(default, str):
                value = os.fsdecode(value)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be of type {type(default).__name__}, not {value!r}") from None
        if name == "precision" and value not in PRECISIONS:
            raise ValueError(f"precision must be {' or '.join(map(repr, PRECISIONS))}, not {value!r}")
        object.__setattr__(self, name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"a configuration entry is a pair of strings, not {key!r} and {value!r}")
        if not key:
            raise RuntimeError("a configuration key cannot be empty")
        self.config[key] = value

    def _entry(self, key: str) -> str:
        if key not in self.config:
            raise RuntimeError(f"there is no configuration entry with the key {key!r}")
        return self.config[key]

    def log(self, severity: int, message: object) -> None:
        if is_logged(severity, self.log_severity_level):
            print(f"[{'VIWEF'[severity]}:sardonyx:{self.logid}] {message}", file=sys.stderr)


@dataclass(slots=True, weakref_slot=True, eq=False)
class SessionOptions(_Options):
    """A session copies its options, so later changes do not reach it."""

    intra_op_num_threads: int = 0  # With 0, there is one for each processor that the process may use.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    precision: str = PRECISIONS[0]  # "fast" trades the last digits of float32 products for speed.
    config: dict[str, str] = field(default_factory=dict)
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, np.ndarray] = field(default_factory=dict)
    transformers: list[Transformer] = field(default_factory=list)
    custom_operators: list[CustomOperator] = field(default_factory=list)

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Use this tensor for the model's initialiser of that name. It must not change while a session has it."""
        self.initializers[name] = ort_value.numpy()

    def register_graph_transformer(self, transformer: Transformer) -> None:
        """Add a rule, or any function that changes an `onnx_ir.Model` in place, ahead of the built-in rules."""
        if not callable(transformer) or isinstance(transformer, type):
            raise TypeError(f"a transformer is a rule's instance or a function of a model, not {transformer!r}")
        self.transformers.append(transformer)

    def register_custom_operator(self, custom_operator: CustomOperator) -> None:
        """Add an instance of one of the operator classes in `sardonyx.custom`."""
        if not hasattr(custom_operator, "bind"):
            raise TypeError(f"{custom_operator!r} is not one of the operator classes in sardonyx.custom")
        self.custom_operators.append(custom_operator)

    def register_custom_ops_library(self, library: str) -> None:
        raise Unsupported(f"native operator libraries such as {library!r} cannot be used: see register_custom_operator")

    def copy(self) -> SessionOptions:
        """Returns a plain `SessionOptions`, since a subclass may have any constructor."""
        return SessionOptions(*(copy.copy(getattr(self, option.name)) for option in fields(SessionOptions)))


@dataclass(slots=True, weakref_slot=True, eq=False)
class RunOptions(_Options):
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False
    config: dict[str, str] = field(default_factory=dict)
    cancellation: Cancellation = field(default_factory=Cancellation, repr=False)

    @property
    def terminate(self) -> bool:
        """Set it, from any thread, to make the runs that have these options fail soon."""
        return self.cancellation.is_set

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self.cancellation.set(bool(value))

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._entry

    def shrinks_arena(self, card: int | None) -> bool:
        devices = list(filter(None, self.config.get("memory.enable_memory_arena_shrinkage", "").split(";")))
        for device in devices:
            if device not in ("cpu", "cpu:0") and (card is None or device != f"gpu:{card}"):
                raise InvalidArgument(f"there is no arena to shrink on the device {device!r}")
        return bool(devices)
