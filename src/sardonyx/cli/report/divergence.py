"""Find the node at which Sardonyx and a reference part ways.

Making every value an output would undo the very fusions that may be at fault. So the graph is cut short instead, and
only the values that cross the cut become outputs: all before it is rewritten and fused as in the whole model.
"""

import bisect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import EncodeError

from ...errors import Fail
from ...graph.load import describe
from ...graph.scopes import needed_nodes, reads
from ...rewrites import Outcome
from ...session.models import open_model, optimize, to_proto
from ..display import status
from ..io.inputs import Feed
from ..io.sessions import named_outputs, open_session
from .differences import difference

type Values = dict[str, Any]
type Reference = Callable[[bytes, Feed], Values]


class Divergence(NamedTuple):
    node: str
    value: str
    relative_error: float
    cause: str  # "operator", "rewrite" or "fusion"
    details: list[str]


class _Prefixes:
    def __init__(self, path: Path) -> None:
        model = open_model(path, ()).model
        self._proto, self._graph = to_proto(model, path), model.graph
        self._protos = dict(zip(model.graph, self._proto.graph.node, strict=True))
        self.nodes = needed_nodes(model.graph)

    def model(self, length: int) -> bytes:
        kept, whole = self.nodes[:length], self._proto.graph
        later = {*self._graph.outputs, *(value for node in self.nodes[length:] for value in reads(node))}
        crossing = [value.name for node in kept for value in node.outputs if value in later]
        used = {value.name for node in kept for value in reads(node)} | {value.name for value in whole.input}
        graph = onnx.helper.make_graph(
            [self._protos[node] for node in kept],
            "prefix",
            whole.input,
            [onnx.ValueInfoProto(name=name) for name in crossing],
            [tensor for tensor in whole.initializer if tensor.name in used],
        )
        model = onnx.helper.make_model(graph, opset_imports=self._proto.opset_import, ir_version=self._proto.ir_version)
        try:
            return model.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise Fail("a model of more than 2 GB cannot be searched") from error


def first_divergence(
    path: Path, feed: Feed, reference: Reference, tolerance: float, threads: int, precision: str
) -> Divergence | None:
    """Find a node such that the graph agrees with `reference` when cut before it, and not when cut after it."""
    prefixes = _Prefixes(path)

    def differing(model: bytes, expected: Values, optimizing: bool) -> dict[str, float]:
        actual = named_outputs(open_session(model, threads, optimizing, precision), feed)
        found = {name: difference(actual[name], value, tolerance) for name, value in expected.items()}
        return {name: result.relative_error for name, result in found.items() if result.differs}

    errors: dict[int, dict[str, float]] = {}

    def differs_after(position: int) -> bool:
        status(f"Trying the first {position + 1} of {len(prefixes.nodes)} nodes")
        model = prefixes.model(position + 1)
        errors[position] = differing(model, reference(model, feed), optimizing=True)
        return bool(errors[position])

    position = bisect.bisect_left(range(len(prefixes.nodes)), True, key=differs_after)
    if position == len(prefixes.nodes):
        return None
    node, model = describe(prefixes.nodes[position]), prefixes.model(position + 1)
    place = node, *max(errors[position].items(), key=lambda item: item[1])
    expected = reference(model, feed)
    if differing(model, expected, optimizing=False):
        return Divergence(*place, "operator", [])
    outcomes: list[Outcome] = []
    if differing(optimize(model, report=outcomes).SerializeToString(), expected, optimizing=False):
        applied = [outcome for outcome in outcomes if outcome.declined is None]
        suspects = [outcome for outcome in applied if outcome.node == node] or applied
        return Divergence(*place, "rewrite", list(map(str, suspects)))
    timings = open_session(model, threads, precision=precision).profile_kernels(feed)
    kernels = [f"{timing.label}: {', '.join(timing.origins)}" for timing in timings if node in timing.origins]
    return Divergence(*place, "fusion", kernels)
