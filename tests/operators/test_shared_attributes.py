"""Operators that take their attributes from another function accept those and no others."""

import numpy as np
import pytest
from single_node import Operator
from support import assert_close, normal

from sardonyx.errors import InvalidGraph, Unsupported


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("Conv", 2, {"ceil_mode": 1}),
        ("ConvInteger", 2, {"ceil_mode": 1}),
        ("Col2Im", 3, {"auto_pad": "VALID"}),
        ("DeformConv", 3, {"auto_pad": "VALID"}),
        ("MaxPool", 1, {"kernel_shape": [1], "pooling": 0}),
        ("RNN", 3, {"input_forget": 1}),
    ],
)
def test_a_relative_s_attribute_is_refused(rng, name, inputs, attributes):
    with pytest.raises(InvalidGraph, match=f"attribute '{list(attributes)[-1]}' is not supported"):
        Operator(name, **attributes)(*[normal(rng, 1, 1, 1)] * inputs)


def test_a_shared_attribute_can_be_required(rng):
    x, scale, zero = np.zeros((1, 1, 2), np.uint8), np.array(1, np.float32), np.array(0, np.uint8)
    with pytest.raises(InvalidGraph, match="kernel_shape"):
        Operator("QLinearAveragePool", domain="com.microsoft")(x, scale, zero, scale, zero)


def test_fused_gemm_takes_only_activations_whose_parameters_it_can_give(rng):
    a, b = normal(rng, 3, 4), normal(rng, 4, 5)
    scaled = Operator(
        "FusedGemm", domain="com.microsoft", activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.5
    )
    assert_close(scaled(a, b), 2 * np.tanh(0.5 * a.astype(np.float64) @ b))
    with pytest.raises(Unsupported, match="Clip"):
        Operator("FusedGemm", domain="com.microsoft", activation="Clip")(a, b)
