"""The figures that ONNX Runtime's own tests hold QLinearMatMul to. Each must come out exactly."""

import numpy as np
import pytest
from support import labels, make_model, node, session

import sardonyx
from sardonyx.custom import Constant, ExtendedOperator, require

U8, I8 = np.uint8, np.int8
NAMES = "a as az b bs bz ys yz"


def vector(a, b, y):
    """Each of the three is its type, codes, scale and zero point. This gives the node's inputs and its result."""
    values = {}
    for name, (dtype, codes, scale, zero) in {"a": a, "b": b, "y": y}.items():
        values |= {name: np.array(codes, dtype), f"{name}s": np.array(scale, "f4"), f"{name}z": np.array(zero, dtype)}
    return values, values.pop("y")


A = [[208, 236, 0, 238], [3, 214, 255, 29]]
A_LOWER = [[208, 126, 0, 238], [3, 214, 255, 29]]
A_SIGNED = [[[80, -2, -128, 110], [-125, 86, 127, -99]], [[80, 108, -128, 110], [-125, 86, 127, -99]]]
B = [[152, 51, 244], [60, 26, 255], [0, 127, 246], [127, 254, 247]]
B_SIGNED = [
    [[-43, 51, -34], [60, 26, -17], [0, 63, -55], [47, -29, -31]],
    [[-62, 51, -42], [60, 26, -22], [0, -8, -19], [37, -2, -47]],
]
Y = [[168, 115, 255], [1, 66, 151]]

ROWS = [[125, 135, 133, 122], [132, 123, 136, 135]]
ROWS_SIGNED = [[-3, 7, 5, -6], [4, -5, 8, 7]]
COLUMNS = [[0, -8, 2, 3], [-11, -13, -8, 1], [2, 4, 4, -10], [3, 2, -11, 2]]
BY_COLUMN = I8, COLUMNS, [0.1, 0.2, 0.3, 0.4], [[1, -2, 2, -1]]  # the scale is [4], and the zero point [1, 4]
BY_MATRIX = I8, [COLUMNS] * 2, [[[0.1, 0.2, 0.3, 0.4]], [[0.4, 0.3, 0.2, 0.1]]], [[[1, -2, 2, -1]], [[2, -4, -1, 0]]]
BY_COLUMN_Y = [[[128, 128, 148, 118], [136, 144, 142, 121]], [[126, 122, 137, 128], [157, 150, 136, 128]]]
BY_COLUMN_Y_SIGNED = [[[0, 0, 20, -10], [8, 16, 14, -7]], [[-2, -6, 9, 0], [29, 22, 8, 0]]]

VECTORS = {
    "u8 u8": vector((U8, A, 0.0066, 113), (U8, B, 0.00705, 114), (U8, Y, 0.0107, 118)),
    "u8 i8": vector(
        (U8, A_LOWER, 0.0066, 113), (I8, B_SIGNED[0], 0.00802, 0), (U8, [[129, 94, 113], [147, 154, 104]], 0.0123, 118)
    ),
    "i8 i8": vector(
        (I8, A_SIGNED[0], 0.0066, -15), (I8, B_SIGNED[0], 0.00802, 0), (I8, [[1, -34, -15], [19, 26, -24]], 0.0123, -10)
    ),
    "batched u8 u8": vector((U8, [A, A], 0.0066, 113), (U8, [B, B], 0.00705, 114), (U8, [Y, Y], 0.0107, 118)),
    "batched u8 i8": vector(
        (U8, [A_LOWER, A], 0.0066, 113),
        (I8, B_SIGNED, 0.00802, -2),
        (U8, [[[130, 95, 114], [148, 155, 105]], [[146, 157, 75], [160, 101, 134]]], 0.0123, 118),
    ),
    "batched i8 i8": vector(
        (I8, A_SIGNED, 0.0066, -15),
        (I8, B_SIGNED, 0.00802, -2),
        (I8, [[[2, -33, -14], [20, 27, -23]], [[18, 29, -53], [32, -27, 6]]], 0.0123, -10),
    ),
    "one-element scales": vector((U8, A, [0.0066], [113]), (U8, B, [0.00705], [114]), (U8, Y, [0.0107], [118])),
    "empty": vector(
        (U8, np.empty((0, 4)), [0.0066], [113]), (U8, B, [0.00705], [114]), (U8, np.empty((0, 3)), [0.0107], [118])
    ),
    "by column u8": vector((U8, ROWS, 0.1, 133), BY_COLUMN, (U8, BY_COLUMN_Y[0], 0.2, 130)),
    "by column i8": vector((I8, ROWS_SIGNED, 0.1, 5), BY_COLUMN, (I8, BY_COLUMN_Y_SIGNED[0], 0.2, 2)),
    "batched by column u8": vector((U8, [ROWS] * 2, 0.1, 133), BY_MATRIX, (U8, BY_COLUMN_Y, 0.2, 130)),
    "batched by column i8": vector((I8, [ROWS_SIGNED] * 2, 0.1, 5), BY_MATRIX, (I8, BY_COLUMN_Y_SIGNED, 0.2, 2)),
}


def split(values, fed):
    """The inputs, and the initialisers."""
    return {name: values[name] for name in fed.split()}, {k: v for k, v in values.items() if k not in fed.split()}


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("fed", [NAMES, "a", ""], ids=["inputs", "initialisers", "folded"])
@pytest.mark.parametrize("name", VECTORS)
def test_vector(name, fed):
    values, expected = VECTORS[name]
    inputs, weights = split(values, fed)
    [y] = session(make_model([node("QLinearMatMul", NAMES)], inputs, weights, opset=10)).run(None, inputs)
    np.testing.assert_array_equal(y, expected, strict=True)


def extended(inputs, weights, packings):
    """QLinearMatMul under another domain, which refuses to run unless its weights were packed."""

    def pack(*constants):
        packings.append(constants[3])
        return constants[3]

    def checked(*operands, base, packed):
        require(packed is not None and isinstance(operands[3], Constant), "b was not packed")
        return base(*operands)

    options = sardonyx.SessionOptions()
    options.register_custom_operator(
        ExtendedOperator("testing", "Checked", checked, base="QLinearMatMul", base_opset=10, since=10, pack=pack)
    )
    model = make_model([node("Checked", NAMES, domain="testing")], inputs, weights, opset=10, domains={"testing": 10})
    return sardonyx.InferenceSession(model.SerializeToString(), options)


@pytest.mark.usefixtures("target")
def test_an_extension_sees_constant_weights_packed_once():
    (values, expected), packings = VECTORS["one-element scales"], []
    inputs, weights = split(values, "a")
    ours = extended(inputs, weights, packings)
    for _ in range(2):
        np.testing.assert_array_equal(ours.run(None, inputs)[0], expected, strict=True)
    np.testing.assert_array_equal(packings, [B])

    built_in = session(make_model([node("QLinearMatMul", NAMES)], inputs, weights, opset=10))
    assert labels(ours, inputs) == labels(built_in, inputs)  # it adds no work to a run


def test_an_extension_sees_that_fed_weights_are_not_packed():
    inputs, weights = split(VECTORS["one-element scales"][0], "a b")
    with pytest.raises(sardonyx.Error, match="b was not packed"):
        extended(inputs, weights, []).run(None, inputs)
