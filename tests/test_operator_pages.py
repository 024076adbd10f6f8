"""The pages about operators agree with the code."""

import re
from collections import defaultdict

from sardonyx.ops import registry
from tools import operator_table


def test_the_table_is_current():
    assert operator_table.PAGE.read_text() == operator_table.updated_page(), "run `python -m tools.operator_table`"


def test_the_example_of_adding_an_operator(rng, monkeypatch):
    monkeypatch.syspath_prepend(operator_table.PAGE.parents[1] / "tests/operators")
    monkeypatch.setattr(registry, "OPERATORS", defaultdict(dict, registry.OPERATORS))
    page = operator_table.PAGE.with_name("adding-an-operator.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    names["test_bias_split_gelu"](rng)
