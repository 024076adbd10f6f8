"""The session: a loaded model that runs."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..compiler.executable import Executable
from ..compiler.lowering import graph_body
from ..cpu import target
from ..cpu.assemble import Backend
from ..errors import InvalidArgument
from ..graph.load import load
from ..ops.registry import bind
from ..ports import Port
from ..rewrites import basic_transformer
from ..runtime.native import Settings, Timing
from ..runtime.pool import MAX_THREADS, default_threads
from .feeds import checked
from .options import GraphOptimizationLevel, SessionOptions


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Loads a model from a path or bytes. Any number of threads may call `run` at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
    ) -> None:
        options = sess_options or SessionOptions()
        loaded = load(path_or_bytes)
        self._model = loaded.model
        for node in self._model.graph.all_nodes():
            bind(node, self._model.opset_imports)
        self._inputs = {port.name: _overridden(port, options) for port in loaded.inputs}
        self._overridable = {port.name: port for port in loaded.overridable}
        self._outputs = loaded.outputs
        self._positions = {port.name: position for position, port in enumerate(loaded.outputs)}
        self._backend = Backend(
            target.current_target(), options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        )
        self._settings = _settings(options)
        self._lock = threading.Lock()
        self._usual = self._build(list(self._inputs.values()))
        self._overriding: dict[tuple[str, ...], Executable] = {}
        self._usual.compile_ahead()

    def _build(self, ports: Sequence[Port]) -> Executable:
        """The model with these inputs. Weights that are listed as inputs but not fed are constants."""
        model = self._model.clone() if self._overridable else self._model
        graph = model.graph
        by_name = {value.name: value for value in graph.inputs}
        graph.inputs.clear()
        for port in ports:
            graph.initializers.pop(port.name, None)
            by_name[port.name].const_value = None
            graph.inputs.append(by_name[port.name])
        if self._backend.optimizing:
            basic_transformer()(model)
        return Executable(graph_body(graph, model.opset_imports), ports, self._backend, self._settings)

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._overridable.values()]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them. They are new arrays, which belong to the caller."""
        for name in output_names or ():
            if name not in self._positions:
                raise InvalidArgument(f"the model has no output {name!r}: its outputs are {list(self._positions)}")
        outputs = self._run(input_feed, None)
        return [outputs[self._positions[name]] for name in output_names] if output_names else outputs

    def profile_kernels(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time each generated kernel."""
        timings: list[Timing] = []
        self._run(input_feed, timings)
        return timings

    def _run(self, feed: Mapping[str, Any], profile: list[Timing] | None) -> list[Any]:
        if feed.keys() == self._inputs.keys():
            return self._usual.run([checked(port, feed[name]) for name, port in self._inputs.items()], profile)
        for name in feed:
            if name not in self._inputs and name not in self._overridable:
                raise InvalidArgument(f"the model has no input {name!r}: its inputs are {list(self._inputs)}")
        missing = [
            name for name, port in self._inputs.items() if name not in feed and not port.type.startswith("optional")
        ]
        if missing:
            raise InvalidArgument(f"the inputs {missing} are missing")
        fed = tuple(name for name in self._overridable if name in feed)
        ports = [*self._inputs.values(), *(self._overridable[name] for name in fed)]
        with self._lock:
            if fed and fed not in self._overriding:
                self._overriding[fed] = self._build(ports)
        return self._overriding.get(fed, self._usual).run(
            [checked(port, feed.get(port.name)) for port in ports], profile
        )


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))


def _overridden(port: Port, options: SessionOptions) -> Port:
    def size(declared: int | str | None, denotation: str) -> int | str | None:
        if isinstance(declared, int):
            return declared
        return options.sizes_by_name.get(declared or "", options.sizes_by_denotation.get(denotation.lower(), declared))

    return port if port.shape is None else replace(port, shape=tuple(map(size, port.shape, port.denotations)))


def _settings(options: SessionOptions) -> Settings:
    if options.intra_op_num_threads < 0:
        raise InvalidArgument(f"intra_op_num_threads cannot be {options.intra_op_num_threads}")
    return Settings(
        threads=min(options.intra_op_num_threads, MAX_THREADS) or default_threads(),
        flush_denormals=options.config.get("session.set_denormal_as_zero") == "1",
        spinning=options.config.get("session.intra_op.allow_spinning") != "0",
    )
