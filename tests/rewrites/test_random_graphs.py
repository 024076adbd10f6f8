"""Seeded graphs, dense in what the rules match and in what they must decline."""

import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, session

import sardonyx

SIZE = 4  # of every axis but the batch, so that a broadcast along the wrong one is still valid


def random_graph(rng):
    """A model, and two feeds: without and with its overridable weights."""
    rank = int(rng.integers(1, 4))
    nodes, weights, values, ones = [], {}, ["x"], (1,) * rank

    def add(op_type, *inputs, **attributes):
        nodes.append(node(op_type, " ".join(inputs), f"v{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def weight(*shape, stem="w"):
        alike = [name for name, array in weights.items() if array.shape == shape and name.startswith(stem)]
        if alike and rng.random() < 0.3:
            return rng.choice(alike)
        array = normal(rng, *shape) / 2
        weights[name := f"{stem}{len(weights)}"] = abs(array) + 0.5 if stem == "variance" else array
        return add("Identity", name) if rng.random() < 0.1 else name

    def operand():
        if rng.random() < 0.3:
            return add("Unsqueeze", weight(SIZE), add("Constant", value_ints=list(range(1, rank + 1))))
        return weight(*[(SIZE, *ones), (1, SIZE, *ones), (SIZE, *ones), (), (SIZE,), (2, 1, *ones)][rng.integers(6)])

    for _ in range(10):
        x = values[-1] if rng.random() < 0.85 else rng.choice(values)
        match kind := rng.choice(["Conv", "Conv", "Conv", "Mul", "Add", "BatchNormalization", "Identity", "Sub"]):
            case "Conv":
                group, width = int(rng.choice([1, 2, SIZE])), int(rng.choice([1, 3]))
                bias = [weight(SIZE)] if rng.random() < 0.5 else []
                y = add(
                    kind,
                    x,
                    weight(SIZE, SIZE // group, *[width] * rank),
                    *bias,
                    group=group,
                    pads=[width // 2] * 2 * rank,
                )
            case "Mul" | "Add":
                y = add(kind, *rng.permutation([x, operand()]))
            case "BatchNormalization":
                y = add(kind, x, weight(SIZE), weight(SIZE), weight(SIZE), weight(SIZE, stem="variance"))
            case "Identity":
                y = add(kind, x)
            case _:
                y = add(kind, add("Relu", x), rng.choice(values))
        values.append(y)
    feed = {"x": normal(rng, 2, SIZE, *[SIZE] * rank)}
    overridden = {name: np.asarray(2 * array) for name, array in weights.items() if rng.random() < 0.08}
    outputs = [name for name in values[1:-1] if rng.random() < 0.1] + values[-1:]
    return make_model(nodes, feed | overridden, weights, outputs), [feed, feed | overridden]


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_rewritten_models_mean_the_same(first):
    applied = set()
    for seed in range(first, first + 50):
        (model, feeds), report = random_graph(np.random.default_rng(seed)), []
        rewritten = sardonyx.optimize(model, report=report)
        applied |= {outcome.rule for outcome in report if outcome.declined is None}
        for feed in feeds:
            for actual, expected in zip(oracle(rewritten, feed), oracle(model, feed), strict=True):
                assert_close(actual, expected)
    assert len(applied) == 6


@pytest.mark.parametrize("seed", range(1000, 1010))
def test_sessions_agree_with_rewrites_on_and_off(seed):
    model, feeds = random_graph(np.random.default_rng(seed))
    on, off = session(model), session(model, optimize=False)
    for feed in feeds:
        for results in zip(on.run(None, feed), off.run(None, feed), oracle(model, feed), strict=True):
            assert_close(results[0], results[1])
            assert_close(results[1], results[2])
