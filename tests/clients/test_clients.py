"""Published packages, unmodified, give the same results under the alias as on ONNX Runtime."""

import numpy as np
import pytest

from bench.clients import PROGRAMS, Unavailable, difference, outcomes, tolerance


@pytest.mark.parametrize("name", PROGRAMS)
def test_client(name):
    try:
        ours, theirs = outcomes(name)
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert all(len(np.unique(array)) > 1 for array in theirs.arrays.values()), "such results would match by luck"
    assert difference(ours, theirs) <= tolerance(name)
