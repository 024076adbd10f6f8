"""A model that is loaded and has a session's options applied: what a session compiles from."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..codegen.backend import Backend
from ..compiler.lowering import graph_body
from ..compiler.tracing import Tracing
from ..cpu.backend import CpuBackend
from ..errors import InvalidArgument
from ..graph.tensors import array_of, tensor_of
from ..image import ModelImage
from ..ops.registry import bind
from ..ports import Interface, ModelMetadata, Port
from ..processors import target
from ..rewrites import Outcome, basic_transformer
from ..runtime.executable import Trace
from ..runtime.segment import Settings
from ..runtime.system.compiling import compiling
from ..runtime.system.mapping import Stowage, mapping_of, stowing
from .environment import VERBOSE
from .inference import complete_outputs
from .models import open_model, save, transform
from .options import ExecutionMode, GraphOptimizationLevel, SessionOptions

_NO_VERSION = 2**63 - 1  # ONNX Runtime reports this for a model that has none.


def new_backend(options: SessionOptions, settings: Settings) -> Backend:
    optimizing = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    parallel = options.execution_mode == ExecutionMode.ORT_PARALLEL
    host = CpuBackend(target.current_target(), optimizing, overlapping=parallel, fast=options.precision == "fast")
    if settings.device is None:
        return host
    from ..cuda.backend import CudaBackend

    return CudaBackend(settings.device, host)


class PreparedModel:
    """What `tracing` returns works only while this object lives."""

    def __init__(
        self, source: Path | bytes, image: ModelImage, options: SessionOptions, settings: Settings, backend: Backend
    ) -> None:
        self._options, self._settings, self._backend, self._optimizing = options, settings, backend, backend.optimizing
        # What a user's arrays or code put into the graph never reaches the disk.
        on_disk = mapping_of(image.skeleton) and not (options.initializers or options.transformers)
        self._stowage = Stowage(source, image.skeleton) if on_disk and isinstance(source, Path) else None
        with stowing(self._stowage):
            loaded = open_model(image, options.custom_operators)
        self._model = model = loaded.model
        _replace_initializers(model.graph, options.initializers)
        if self._optimizing:
            self._log(transform(model, options.transformers))
        for node in model.graph.all_nodes():
            bind(node, model.opset_imports, options.custom_operators)
        if options.optimized_model_filepath:
            weights_file = options.config.get("session.optimized_model_external_initializers_file_name")
            save(self._rewritten(model.clone()), source, options.optimized_model_filepath, weights_file)
        inputs, outputs = (tuple(_overridden(x, options) for x in side) for side in (loaded.inputs, loaded.outputs))
        outputs = complete_outputs(model, inputs, outputs)
        self.interface = Interface(inputs, loaded.overridable, outputs, _metadata(model))
        self._empty_with_this(model)

    def _empty_with_this(self, model: ir.Model) -> None:
        if not self._options.transformers:  # A user's transformer may have kept the model.
            weakref.finalize(self, _empty, weakref.ref(model.graph)).atexit = False

    def _log(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self._options.log(VERBOSE, outcome)

    def _rewritten(self, model: ir.Model) -> ir.Model:
        if self._optimizing:
            self._log(basic_transformer()(model))
        return model

    def tracing(self, ports: Sequence[Port]) -> Trace:
        """Returns the compiler for these inputs. Weights that are listed as inputs but not fed are constants."""
        model = self._model
        if self.interface.overridable:
            self._empty_with_this(model := model.clone())
        graph = model.graph
        by_name = {value.name: value for value in graph.inputs}
        graph.inputs.clear()
        for port in ports:
            graph.initializers.pop(port.name, None)
            by_name[port.name].const_value = None
            graph.inputs.append(by_name[port.name])
        with stowing(self._stowage):
            body = graph_body(self._rewritten(model).graph, model.opset_imports)
        custom = self._options.custom_operators
        return compiling()(Tracing(body, ports, self._backend, self._settings, custom, self._stowage))


def _empty(reference: weakref.ref[ir.Graph]) -> None:
    """Free a graph's weights at once. Its reference cycles would keep them until the collector runs."""
    if (graph := reference()) is None:
        return
    for part in (graph, *graph.subgraphs()):
        for value in part.initializers.values():
            value.const_value = None
        for node in part:
            node.attributes.clear()
            node.meta.clear()
            for value in node.outputs:
                value.const_value = None


def _metadata(model: ir.Model) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name or "",
        graph_name=model.graph.name or "",
        domain=model.domain or "",
        description=model.doc_string or "",
        graph_description=model.graph.doc_string or "",
        version=_NO_VERSION if model.model_version is None else model.model_version,
        custom_metadata_map=dict(model.metadata_props),
    )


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
