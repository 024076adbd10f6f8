"""`sardonyx inspect`: what a model is made of, and whether it can run."""

import logging
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...errors import Error, Unsupported, printable
from ...graph.load import LoadedModel, describe, load
from ...graph.tensors import array_of
from ...ops.registry import Call, bind, given_inputs
from ...ops.tracer import NeedsData
from ...tensors.tensor import Constant, NeedsValue
from ..display import json_option, shape_text, status, table, to_json
from ..io.inputs import Inputs, concrete_shape, input_options
from ..io.sessions import open_session
from ..io.sources import model_argument

_PLAN = "label", "tasks", "cycles", "schedule", "origins"


@click.command("inspect")
@model_argument
@input_options
@click.option("--no-run", is_flag=True, help="Do not compile and run the model, so count no FLOPs.")
@click.option("--plan", is_flag=True, help="Show each kernel with its schedule.")
@json_option
def inspect_command(model: Path, inputs: Inputs, no_run: bool, plan: bool, as_json: bool) -> None:
    """Show MODEL's ports, opsets, operators, parameters, FLOPs and everything in it that is unsupported.

    FLOPs are counted in one run. The exit status is 1 if anything is unsupported.

    \b
    Examples:
      sardonyx inspect model.onnx
      sardonyx inspect hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim sequence_length=128
    """
    if plan and no_run:
        raise click.UsageError("--plan needs the run that --no-run skips")
    loaded = load(model)
    report = _contents(loaded) | {"unsupported": _unsupported(loaded.model, inputs)}
    report |= {"flops": None, "flops_at": None, "run_error": None}
    if not no_run and not report["unsupported"]:
        status("Compiling")
        try:
            session = open_session(model)
            feed = inputs.feed(session)
            timings = session.profile_kernels(feed)
            report["flops"] = sum(timing.flops for timing in timings)
            if plan:
                report["plan"] = [{name: getattr(timing, name) for name in _PLAN} for timing in timings]
            report["flops_at"] = {name: getattr(value, "shape", None) for name, value in feed.items()}
        except Unsupported as error:
            report["unsupported"] = [{"operator": "", "reason": error.reason, "nodes": []}]
        except Error as error:
            if inputs != Inputs():  # made-up inputs may well not suit a sound model, but the user's own should
                raise
            report["run_error"] = error.reason
    click.echo(to_json(report) if as_json else _text(report))
    if report["unsupported"]:
        raise click.exceptions.Exit(1)


def _operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _weight(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    if node is not None and _operator(node) == "Constant" and "value" in node.attributes:
        tensor = node.attributes["value"].value
        return tensor if isinstance(tensor, ir.TensorProtocol) else None
    return value.const_value


def _contents(loaded: LoadedModel) -> dict[str, Any]:
    model = loaded.model
    nodes = list(model.graph.all_nodes())
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += (value for node in nodes for value in node.outputs)
    weights = [tensor for tensor in map(_weight, values) if tensor is not None]
    sides = {"inputs": loaded.inputs, "overridable": loaded.overridable, "outputs": loaded.outputs}
    return {
        "producer": " ".join(filter(None, [model.producer_name, model.producer_version])),
        "ir_version": model.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "metadata": dict(model.metadata_props),
        **{side: [{"name": p.name, "type": p.type, "shape": p.shape} for p in ports] for side, ports in sides.items()},
        "operators": dict(Counter(map(_operator, nodes)).most_common()),
        "parameters": sum(tensor.size for tensor in weights),
        "parameter_bytes": sum(tensor.nbytes for tensor in weights),
    }


def _unsupported(model: ir.Model, inputs: Inputs) -> list[dict[str, Any]]:
    """Each node is tried alone, since a session stops at the first that fails."""
    _infer_shapes(model, inputs)
    found = defaultdict(list)
    for node in model.graph.all_nodes():
        try:
            _try_lowering(node, bind(node, model.opset_imports))
        except Error as error:
            found[_operator(node), error.reason.removeprefix(f"{describe(node)}: ")].append(describe(node))
    return [{"operator": operator, "reason": reason, "nodes": nodes} for (operator, reason), nodes in found.items()]


def _infer_shapes(model: ir.Model, inputs: Inputs) -> None:
    for value in model.graph.inputs:
        if value.shape is not None:
            declared = [size if isinstance(size, int) else size.value for size in value.shape]
            value.shape = ir.Shape(inputs.shapes.get(value.name or "") or concrete_shape(declared, inputs.dims))
    logging.getLogger(ShapeInferencePass.__module__).setLevel(logging.ERROR)  # it may fail, and would log a traceback
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _try_lowering(node: ir.Node, call: Call) -> None:
    """Some forms of an operator are refused only once the types and shapes of its inputs are seen."""
    if call.operator.host or call.operator.traces:
        return
    given: list[Constant | None] = []
    for value in given_inputs(node):
        if value is None:
            given.append(None)
        elif (weight := _weight(value)) is not None:
            given.append(Constant(array_of(weight)))
        elif isinstance(value.type, ir.TensorType) and value.dtype and value.shape is not None:
            if not all(isinstance(size, int) and size >= 0 for size in value.shape):
                return
            given.append(Constant(np.broadcast_to(np.ones((), value.dtype.numpy()), value.shape.numpy())))
        else:
            return
    try:
        call.lower(given)
    except Unsupported:
        raise
    except (Error, NeedsValue, NeedsData):
        return  # The stand-in contents may be to blame.


def _problem(operator: str, reason: str, nodes: list[str]) -> str:
    return printable(f"  {operator} ({len(nodes)}, first {nodes[0]}): {reason}" if nodes else f"  {reason}")


def _text(report: dict[str, Any]) -> str:
    flops = "not counted"
    if report["flops"] is not None:
        shapes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in report["flops_at"].items())
        flops = f"{report['flops']:,}" + (f" for {shapes}" if shapes else "")
    elif report["run_error"]:
        flops += f", as a run on made-up inputs failed (see -i, --dim and --shape): {report['run_error']}"
    facts = [
        ("Opsets", ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())),
        ("IR version", report["ir_version"]),
        ("Parameters", f"{report['parameters']:,} in {report['parameter_bytes'] / 1e6:,.2f} MB"),
        ("FLOPs", flops),
        *([("Overridable", f"{len(report['overridable'])} initialisers")] if report["overridable"] else []),
    ]
    ports = [
        (side[:-1], port["name"], port["type"], shape_text(port["shape"]))
        for side in ("inputs", "outputs")
        for port in report[side]
    ]
    plan = [
        (x["label"], x["tasks"], f"{x['cycles']:,.0f}" if x["cycles"] else "", x["schedule"])
        for x in report.get("plan", ())
    ]
    problems = [_problem(**entry) for entry in report["unsupported"]]
    return "\n\n".join(
        [
            table(("Producer", report["producer"] or "unknown"), facts),
            table(("port", "name", "type", "shape"), ports),
            table(("operator", "nodes"), report["operators"].items(), right=[1]),
            *([table(("kernel", "tasks", "cycles", "schedule"), plan, right=[1, 2])] if plan else []),
            "\n".join(["Unsupported:", *problems]) if problems else "Every operator is supported.",
        ]
    )
