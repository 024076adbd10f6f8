"""Work on a model that needs no session: rewrite it, save it, or compute some of its nodes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ..compiler.lowering import graph_body
from ..compiler.tracing import Tracing
from ..cpu.backend import CpuBackend
from ..errors import Error, Fail, InvalidArgument
from ..graph.files import Source, as_source, parse
from ..graph.load import LoadedModel, load
from ..graph.scopes import defined_values, needed_nodes, reads
from ..graph.tensors import array_of, tensor_of
from ..image import ModelImage
from ..ops.registry import CustomOperator, given_inputs
from ..processors import target
from ..rewrites import Outcome, Transformer, basic_transformer
from ..rewrites.evaluation import NotEvaluated, evaluate_node
from ..rewrites.site import attach_operators
from ..runtime.executable import Executable
from ..runtime.interpreter import detach
from ..runtime.pool import default_threads
from ..runtime.segment import Settings
from .options import GraphOptimizationLevel

_LARGEST_INLINE = 2_000_000_000  # This many bytes of weights still fit a protobuf, which ends at 2 GiB.


def open_model(source: Source | ModelImage, custom: Sequence[CustomOperator]) -> LoadedModel:
    """Load a model, and leave only the overridable initialisers among its graph's inputs."""
    loaded = load(source)
    names, inputs = {port.name for port in (*loaded.inputs, *loaded.overridable)}, loaded.model.graph.inputs
    kept = [value for value in inputs if value.name in names]
    inputs.clear()
    inputs.extend(kept)
    attach_operators(loaded.model, custom)
    return loaded


def transform(model: ir.Model, transformers: Iterable[Transformer]) -> list[Outcome]:
    """Run each transformer, and check that it keeps the model's inputs and outputs."""

    def interface() -> list[list[str | None]]:
        return [[value.name for value in side] for side in (model.graph.inputs, model.graph.outputs)]

    outcomes: list[Outcome] = []
    for transformer in transformers:
        before, name = interface(), getattr(transformer, "__name__", type(transformer).__name__)
        try:
            report = transformer(model)
            model.graph.sort()
        except Error:
            raise
        except Exception as error:
            raise Fail(f"the transformer {name} failed ({type(error).__name__}: {error})") from error
        if interface() != before:
            raise Fail(f"the transformer {name} changed the model's inputs or outputs")
        if isinstance(report, list):
            outcomes += (item for item in report if isinstance(item, Outcome))
    return outcomes


def to_proto(model: ir.Model, source: Source) -> onnx.ModelProto:
    """Serialise the model with the ports that `source` declares, since loading drops types that onnx-ir lacks."""
    original = parse(source)[0].graph
    inputs, outputs = ({value.name: value for value in side} for side in (original.input, original.output))
    NameFixPass()(model)  # A rewrite may bring a value into a subgraph that hides its name.
    proto = ir.serde.serialize_model(model)
    for declared, side in (inputs, proto.graph.input), (outputs, proto.graph.output):
        for value in side:
            value.CopyFrom(declared[value.name])
    proto.ir_version = max(proto.ir_version, 4)  # Before that, every initialiser had to be an input.
    return proto


def save(model: ir.Model, source: Source, path: str, weights_file: str | None = None) -> None:
    """Weights go to a file beside the model if `weights_file` names one, or if they are too large for it."""
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    if not weights_file and sum(tensor.nbytes for tensor in weights if tensor is not None) > _LARGEST_INLINE:
        weights_file = f"{Path(path).name}.data"
    proto = to_proto(model, source)
    try:
        if weights_file:
            if Path(weights_file).name != weights_file:
                raise ValueError(f"the weights' file {weights_file!r} must be a plain name")
            Path(path).with_name(weights_file).unlink(missing_ok=True)  # onnx would append to it.
            for tensor in proto.graph.initializer:
                if len(tensor.raw_data) >= 1024:
                    onnx.external_data_helper.set_external_data(tensor, weights_file)
        onnx.save_model(proto, path, format="protobuf")
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot save the optimised model as {path!r}: {error}") from error


def optimize(
    model: Source | onnx.ModelProto,
    level: int = GraphOptimizationLevel.ORT_ENABLE_BASIC,
    *,
    transformers: Sequence[Transformer] = (),
    custom_operators: Sequence[CustomOperator] = (),
    built_in: bool = True,
    report: list[Outcome] | None = None,
) -> onnx.ModelProto:
    """Returns a rewritten copy: `transformers` run first, then the `built_in` rules, unless the level is off.

    `report` receives what each rule did with each node that it was offered, or why it declined.
    """
    source = as_source(model)
    result = open_model(source, custom_operators).model
    if GraphOptimizationLevel(level) != GraphOptimizationLevel.ORT_DISABLE_ALL:
        outcomes = transform(result, [*transformers, *([basic_transformer()] if built_in else [])])
        if report is not None:
            report += outcomes
    return to_proto(result, source)


def evaluate(
    model: Source | onnx.ModelProto,
    names: Sequence[str],
    initializers: Mapping[str, np.ndarray] | None = None,
    *,
    custom_operators: Sequence[CustomOperator] = (),
) -> list[Any]:
    """Compute the values called `names`, anywhere in the main graph, from initialisers alone.

    `initializers` adds to the model's own or replaces them, and may stand for any value.
    """
    opened = open_model(as_source(model), custom_operators).model
    graph, opsets = opened.graph, opened.opset_imports
    _narrow(graph, names, initializers or {})
    values = {
        value: array_of(value.const_value) for value in graph.initializers.values() if value.const_value is not None
    }
    try:
        for node in needed_nodes(graph):
            inputs = [None if value is None else values[value] for value in given_inputs(node)]
            values.update(zip(node.outputs, evaluate_node(node, inputs, opsets, custom_operators), strict=False))
    except NotEvaluated:
        backend, settings = CpuBackend(target.current_target()), Settings(default_threads())
        return Executable(Tracing(graph_body(graph, opsets), [], backend, settings, custom_operators)).run([])
    return [detach(values[value]) for value in graph.outputs]


def _narrow(graph: ir.Graph, names: Sequence[str], initializers: Mapping[str, np.ndarray]) -> None:
    """Make `names` the outputs of a graph without inputs."""
    by_name = {value.name: value for value in defined_values(graph)}
    for name in (*names, *initializers):
        if not name or name not in by_name:
            raise InvalidArgument(f"the graph has no value {name!r}")
    graph.inputs.clear()
    graph.outputs.clear()
    for name, array in initializers.items():
        array = np.asarray(array)
        given = ir.Value(name=name, const_value=tensor_of(array.astype(object) if array.dtype.kind == "U" else array))
        by_name[name].replace_all_uses_with(given)
        graph.initializers[name] = by_name[name] = given
    graph.outputs.extend(by_name[name] for name in names)
    for value in (*graph.outputs, *(value for node in needed_nodes(graph) for value in reads(node))):
        if value.producer() is None and value.const_value is None:
            raise InvalidArgument(f"the input {value.name!r} is needed, and it has no initialiser")
