"""Every kernel of a profile names the nodes that it comes from."""

import numpy as np
from support import make_model, node, normal, session


def operators(nodes, inputs, weights):
    """Each kernel's kind, and the operators of its nodes."""
    timings = session(make_model(nodes, inputs, weights)).profile_kernels(inputs)
    return [(timing.label.split()[0], {origin.split()[0] for origin in timing.origins}) for timing in timings]


def test_laying_out_an_input_belongs_to_its_reader(rng):
    kernels = operators([node("Conv", "x w")], {"x": normal(rng, 1, 20, 9, 8)}, {"w": normal(rng, 18, 20, 1, 1)})
    assert len(kernels) > 1
    assert all(names == {"Conv"} for _, names in kernels)


def test_the_copy_of_a_channel_shuffle_names_it(rng):
    weights = {"w": normal(rng, 36, 20, 1, 1), "taps": normal(rng, 36, 1, 3, 3)}
    nodes = [
        node("Conv", "x w", "a"),
        node("Reshape", "a halves", "split"),
        node("Transpose", "split", "swapped", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "swapped whole", "shuffled"),
        node("Conv", "shuffled taps", group=36),
    ]
    shapes = {"halves": [1, 2, 18, 9, 8], "whole": [1, 36, 9, 8]}
    kernels = operators(nodes, {"x": normal(rng, 1, 20, 9, 8)}, weights | shapes)
    assert all(names for _, names in kernels)
    assert sum(names == {"Reshape", "Transpose"} for _, names in kernels) == 1


def test_a_view_belongs_to_the_product_that_reads_through_it(rng):
    nodes = [node("Slice", "x starts ends", "rows"), node("MatMul", "rows w", "p"), node("CumSum", "p axis")]
    weights = {"starts": [2], "ends": [7], "w": normal(rng, 16, 16), "axis": np.array(0)}
    kernels = operators(nodes, {"x": normal(rng, 8, 16)}, weights)
    assert [kernel for kernel in kernels if "Slice" in kernel[1]] == [("matmul", {"Slice", "MatMul"})]
