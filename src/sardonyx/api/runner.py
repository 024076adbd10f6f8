"""A model with its options applied and its programs compiled: what a session runs."""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..compiler.executable import Executable, signature
from ..compiler.lowering import graph_body
from ..cpu import target
from ..cpu.assemble import Backend
from ..errors import InvalidArgument
from ..graph.tensors import array_of, tensor_of
from ..ops.registry import bind
from ..ports import Port
from ..rewrites import Outcome, basic_transformer
from ..runtime.native import Settings, Timing
from ..runtime.pool import MAX_THREADS, default_threads
from . import feeds
from .environment import VERBOSE, log
from .models import Source, open_model, save, transform
from .options import ExecutionMode, GraphOptimizationLevel, SessionOptions

MAX_OVERRIDING = 8  # sets of overridden initialisers whose programs are kept


class Runner:
    def __init__(self, source: Source, options: SessionOptions) -> None:
        self._options = options
        self._optimizing = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        self.settings = _settings(options)
        loaded = open_model(source, options.custom_operators)
        self.model = loaded.model
        self.inputs = {port.name: _overridden(port, options) for port in loaded.inputs}
        self.overridable = {port.name: port for port in loaded.overridable}
        self.outputs = [_overridden(port, options) for port in loaded.outputs]
        self._names = tuple(self.inputs)
        _replace_initializers(self.model.graph, options.initializers)
        if self._optimizing:
            self._log(transform(self.model, options.transformers))
        for node in self.model.graph.all_nodes():
            bind(node, self.model.opset_imports, options.custom_operators)
        if options.optimized_model_filepath:
            weights_file = options.config.get("session.optimized_model_external_initializers_file_name")
            save(self._rewritten(self.model.clone()), source, options.optimized_model_filepath, weights_file)
        self._lock = threading.Lock()
        self._overriding: dict[tuple[str, ...], Executable] = {}
        self.usual = self._build(list(self.inputs.values()))
        self.usual.compile_ahead()

    def _log(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            log(VERBOSE, self._options.log_severity_level, self._options.logid, outcome)

    def _rewritten(self, model: ir.Model) -> ir.Model:
        if self._optimizing:
            self._log(basic_transformer()(model))
        return model

    @functools.cached_property
    def _backend(self) -> Backend:
        parallel = self._options.execution_mode == ExecutionMode.ORT_PARALLEL
        return Backend(target.current_target(), self._optimizing, overlapping=parallel)

    def _build(self, ports: Sequence[Port]) -> Executable:
        """The model with these inputs. Weights that are listed as inputs but not fed are constants."""
        model = self.model.clone() if self.overridable else self.model
        graph = model.graph
        by_name = {value.name: value for value in graph.inputs}
        graph.inputs.clear()
        for port in ports:
            graph.initializers.pop(port.name, None)
            by_name[port.name].const_value = None
            graph.inputs.append(by_name[port.name])
        body = graph_body(self._rewritten(model).graph, model.opset_imports)
        return Executable(body, ports, self._backend, self.settings, self._options.custom_operators)

    def run(
        self,
        feed: Mapping[str, Any],
        profile: list[Timing] | None = None,
        into: Sequence[np.ndarray | None] | None = None,
    ) -> list[Any]:
        """Every output. See `Executable.run` for `into`."""
        # Only checked inputs are remembered, so arrays of the same shapes and types need no second look.
        arrays = feeds.plain_arrays(self._names, feed)
        if arrays is not None and (launch := self.usual.launches.get(signature(arrays))):
            return launch.run(arrays, profile, into)
        ports, executable = list(self.inputs.values()), self.usual
        if feed.keys() != self.inputs.keys():
            self.require_inputs(feed)
            for name in feed:
                if name not in self.inputs and name not in self.overridable:
                    raise InvalidArgument(f"the model has no input {name!r}: its inputs are {list(self.inputs)}")
            ports += (port for name, port in self.overridable.items() if name in feed)
        inputs = [feeds.checked(port, feed.get(port.name)) for port in ports]
        if len(ports) > len(self.inputs):
            executable = self._overriding_executable(ports)
        return executable.run(inputs, profile, into)

    def require_inputs(self, feed: Mapping[str, Any]) -> None:
        absent = self.inputs.keys() - feed.keys()
        missing = [name for name, port in self.inputs.items() if name in absent and "optional(" not in port.type]
        if missing:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def _overriding_executable(self, ports: Sequence[Port]) -> Executable:
        names = tuple(port.name for port in ports)
        with self._lock:
            executable = self._overriding.pop(names) if names in self._overriding else self._build(ports)
            self._overriding[names] = executable
            if len(self._overriding) > MAX_OVERRIDING:
                del self._overriding[next(iter(self._overriding))]  # the one unused for longest
        return executable


def _replace_initializers(graph: ir.Graph, arrays: Mapping[str, np.ndarray]) -> None:
    """One set of options may serve several models, so a name that this one lacks is no mistake."""
    for name in arrays.keys() & graph.initializers.keys():
        value, new = graph.initializers[name], arrays[name]
        assert value.const_value is not None
        old = array_of(value.const_value)
        if (new.dtype, new.shape) != (old.dtype, old.shape):
            raise InvalidArgument(
                f"the initialiser {name!r} is {old.dtype} of shape {list(old.shape)}, "
                f"not {new.dtype} of shape {list(new.shape)}"
            )
        value.const_value = tensor_of(new, name)


def _overridden(port: Port, options: SessionOptions) -> Port:
    def size(declared: int | str | None, denotation: str) -> int | str | None:
        if isinstance(declared, int):
            return declared
        return options.sizes_by_name.get(declared or "", options.sizes_by_denotation.get(denotation.lower(), declared))

    return port if port.shape is None else replace(port, shape=tuple(map(size, port.shape, port.denotations)))


def _settings(options: SessionOptions) -> Settings:
    threads = options.intra_op_num_threads
    return Settings(
        threads=min(threads, MAX_THREADS) if threads > 0 else default_threads(),
        flush_denormals=options.config.get("session.set_denormal_as_zero") == "1",
        spinning=options.config.get("session.intra_op.allow_spinning") != "0",
    )
