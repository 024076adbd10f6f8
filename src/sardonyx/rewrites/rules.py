"""Rules, and the transformer that applies them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, override

import onnx_ir as ir

from ..errors import Fail
from ..graph.load import describe
from .site import Declined, Site

ANY_OPERATOR = "*"

type Transformer = Callable[[ir.Model], object]  # changes the model in place


class Outcome(NamedTuple):
    """What came of offering a node to a rule. `declined` is the reason, or None if the rule was applied."""

    rule: str
    node: str
    declined: str | None

    @override
    def __str__(self) -> str:
        verb = "rewrote" if self.declined is None else "declined"
        return f"{self.rule} {verb} {self.node}" + ("" if self.declined is None else f": {self.declined}")


class Rule:
    """Rewrites the nodes of `domain` whose type is in `op_types`. On its own, it is also a transformer."""

    op_types: tuple[str, ...] = ()
    domain = ""

    def apply(self, node: ir.Node, site: Site) -> None:
        """Change the graph, or raise `Declined` and leave it as it was."""
        raise NotImplementedError

    def __call__(self, model: ir.Model) -> list[Outcome]:
        return RuleBasedTransformer([self])(model)


class RuleBasedTransformer:
    """Offers each node once, in order and in subgraphs too, to the rules for its type, then those for any type."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules: dict[tuple[str, str], list[Rule]] = defaultdict(list)
        for rule in rules:
            self.register(rule)

    def register(self, rule: Rule, *op_types: str) -> None:
        """Register a rule for `op_types`, or else for the types that the rule names."""
        if not (op_types or rule.op_types):
            raise ValueError(f"{type(rule).__name__} names no operator type")
        for op_type in op_types or rule.op_types:
            self._rules["" if op_type == ANY_OPERATOR else rule.domain, op_type].append(rule)

    def __call__(self, model: ir.Model) -> list[Outcome]:
        site, outcomes = Site(model), []
        for node in list(model.graph.all_nodes()):
            for rule in (*self._rules.get((node.domain, node.op_type), ()), *self._rules.get(("", ANY_OPERATOR), ())):
                if node.graph is not None:
                    outcomes.append(_offer(rule, node, site))
        return outcomes


def _offer(rule: Rule, node: ir.Node, site: Site) -> Outcome:
    name, subject = type(rule).__name__, describe(node)
    try:
        rule.apply(node, site)
    except Declined as reason:
        return Outcome(name, subject, str(reason))
    except Exception as error:
        raise Fail(f"{subject}: the rule {name} failed ({type(error).__name__}: {error})") from error
    return Outcome(name, subject, None)
