"""Any schedule gives the right result."""

import numpy as np
import pytest
from forcing import force_direct, force_schedules
from support import assert_close, make_model, node, normal, session

from sardonyx.cpu.schedules import GemmSchedule, LoopSchedule, RowFusionSchedule, StencilSchedule, TopKSchedule

CONV = [node("Conv", "x w", pads=[1] * 4)], (2, 20, 9, 11), {"w": (70, 20, 3, 3)}
GROUPS = [node("Conv", "x w", group=4)], (2, 80, 9, 11), {"w": (80, 20, 1, 1)}
DEPTHWISE = [node("Conv", "x w", group=20)], (2, 20, 9, 11), {"w": (20, 1, 3, 3)}
CASES = [
    (CONV, GemmSchedule, {"tiles": 1, "panels": 1, "bands": 3}, "bands=3"),
    (CONV, GemmSchedule, {"tiles": 99, "panels": 2, "prefetches_weights": 5}, "tiles=99 panels=2"),
    (CONV, GemmSchedule, {"order": "rows"}, "order=rows"),
    (GROUPS, GemmSchedule, {"order": "groups", "groups": 3, "keeps_rows": False}, "groups=3"),
    (DEPTHWISE, StencilSchedule, {"pixels": 2, "blocks_per_task": 5, "prefetches": True}, "pixels=2"),
    (([node("Exp", "x")], (3, 50, 70), {}), LoopSchedule, {"width": 4, "blocks": ((0, 36),)}, "width=4"),
    (([node("Softmax", "x")], (3, 50, 70), {}), RowFusionSchedule, {"blocks_per_task": 7}, "blocks_per_task=7"),
    (([node("TopK", "x k", "y i")], (3, 50, 70), {}), TopKSchedule, {"rows_per_task": 4}, "rows_per_task=4"),
]


@pytest.mark.parametrize(("layer", "kind", "fields", "text"), CASES, ids=[case[-1] for case in CASES])
@pytest.mark.parametrize("free", [(), [0]], ids=["fixed", "free"])
def test_a_forced_schedule(rng, monkeypatch, layer, kind, fields, text, free):
    nodes, shape, shapes = layer
    feed, weights = {"x": normal(rng, *shape)}, {name: normal(rng, *sizes) for name, sizes in shapes.items()}
    model = make_model(nodes, feed, weights | {"k": np.int64([5])}, free=free)
    force_direct(monkeypatch)
    [expected] = session(model).run(None, feed)
    force_schedules(monkeypatch, kind, **fields)
    running = session(model)
    assert_close(running.run(None, feed)[0], expected, 1e-6)
    assert any(text in timing.schedule for timing in running.profile_kernels(feed))
