"""How large a model may be. docs/untrusted-models.md lists every limit."""

from ..errors import InvalidGraph

MAX_NODES = 1_000_000  # Nodes of subgraphs and of inlined functions count.
MAX_EXPANDED_BYTES = 2**31 - 1  # Functions or a sparse tensor may grow to as much as one file could hold.
MAX_GRAPH_DEPTH = 30  # Protobuf itself reads no more than 32.
MAX_CALL_DEPTH = 100
MAX_OPSET = 2**31 - 1


def within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InvalidGraph(f"{what} is past the limit of {limit}")
