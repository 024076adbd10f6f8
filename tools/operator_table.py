"""Write the table of docs/operators.md from the registry and ONNX's schemas: `python -m tools.operator_table`."""

import itertools
import re
from functools import partial
from pathlib import Path

import onnx

from sardonyx.ops.registry import OPERATORS, defined_operator

PAGE = Path(__file__).parents[1] / "docs/operators.md"
_HEAD = "| Domain | Operator | Opsets | Kind |\n| --- | --- | --- | --- |\n"
_SCHEMAS = onnx.defs.get_all_schemas_with_history()
_KNOWN = {(schema.domain, schema.name) for schema in _SCHEMAS}


def _kind(domain: str, name: str, opset: int) -> str | None:
    """None before the version in which ONNX brought the operator in."""
    if (domain, name) in _KNOWN and not onnx.defs.has(name, opset, domain):
        return None
    if operator := defined_operator(domain, name, opset):
        return "host call" if operator.host else "mixed" if operator.traces else "compiled"
    if (domain, name) not in _KNOWN:
        return None
    schema = onnx.defs.get_schema(name, opset, domain)
    return "expansion" if schema.has_function or schema.has_context_dependent_function else "not supported"


def table() -> str:
    rows = []
    for domain, name in sorted(_KNOWN | {key for key, versions in OPERATORS.items() if versions}):
        newest = max((schema.since_version for schema in _SCHEMAS if schema.domain == domain), default=1)
        for kind, group in itertools.groupby(range(1, newest + 1), partial(_kind, domain, name)):
            opsets = list(group)
            span = f"{opsets[0]}+" if opsets[-1] == newest else "-".join(map(str, sorted({opsets[0], opsets[-1]})))
            if kind:
                rows.append(f"| {domain or 'ai.onnx'} | {name} | {span} | {kind} |\n")
    return _HEAD + "".join(rows)


def updated_page() -> str:
    before, after = re.split(re.escape(_HEAD) + r"(?:\|.*\n)*", PAGE.read_text())
    return before + table() + after


if __name__ == "__main__":
    PAGE.write_text(updated_page())
