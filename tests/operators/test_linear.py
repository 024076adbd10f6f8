import numpy as np
import pytest
from single_node import Operator, Weight, assert_same, sample
from support import assert_close, labels, make_model, node, normal, session

from sardonyx.errors import InvalidArgument, InvalidGraph, Unsupported

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("free", [True, ()])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 7, 5), (2, 3, 19, 5)]),
        ("abcd,dbe->eca", [(2, 3, 4, 5), (5, 3, 6)]),
        ("bqc,bchw->bqhw", [(2, 5, 6), (2, 6, 3, 7)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("i...i->...", [(3, 2, 4, 3)]),
        ("iij,jk,kl->li", [(3, 3, 4), (4, 5), (5, 2)]),
        ("i,i,i", [(9,), (9,), (9,)]),
        ("bA,Ac,d", [(2, 3), (3, 4), (5,)]),
        ("aB", [(2, 3)]),
        ("ij,kl->ik", [(2, 3), (4, 5)]),
        ("ij,jk->ik", [(2, 1), (4, 5)]),
        ("ij,ij->ij", [(1, 1), (1, 5)]),
        ("ij,jk->ik", [(2, 0), (0, 5)]),
        ("ij,jk->ik", [(0, 3), (3, 5)]),
        (",i->i", [(), (4,)]),
    ],
)
def test_einsum(rng, equation, shapes, free):
    operands = [sample(rng, shape) for shape in shapes]
    assert_same(Operator("Einsum", equation=equation, free=free)(*operands), np.einsum(equation, *operands))


def test_einsum_at_many_sizes_with_constant_weights(rng):
    einsum, weights = Operator("Einsum", equation="hdo,bshd->bso"), sample(rng, (3, 4, 21))
    for lead in (2, 9), (1, 1), (3, 0), (1, 30):
        x = sample(rng, (*lead, 3, 4))
        assert_same(einsum(Weight(weights), x), np.einsum("hdo,bshd->bso", weights, x))


def test_einsum_contracts_in_one_product_kernel(rng):
    inputs = {"q": normal(rng, 2, 20, 3, 16), "k": normal(rng, 2, 30, 3, 16)}
    model = make_model([node("Einsum", "q k", equation="bqhd,bkhd->bhqk")], inputs)
    assert "matmul" in labels(session(model), inputs)[-1]


@pytest.mark.parametrize(
    ("equation", "error"),
    [
        ("ij", InvalidGraph),
        ("ij,j1", InvalidGraph),
        ("ij,jk->ii", InvalidGraph),
        ("ij,jk->z", InvalidGraph),
        ("ij,jk->i,k", InvalidGraph),
        ("ijk,jk", InvalidArgument),
        ("ii,jk", InvalidArgument),
        ("ij,ij", InvalidArgument),
    ],
)
def test_einsum_errors(rng, equation, error):
    with pytest.raises(error):
        Operator("Einsum", equation=equation)(normal(rng, 2, 3), normal(rng, 3, 4))


def test_integer_gemm(rng):
    a, b, c = (sample(rng, shape, np.int64) for shape in ((5, 3), (4, 3), (4,)))
    large = a * (2**52 + 1)
    assert_same(Operator("Gemm", alpha=-2.0, beta=3.0, transB=1)(large, b, c), -2 * large @ b.T + 3 * c)
    assert_same(Operator("Gemm", alpha=0.5, beta=1.5, transB=1)(a, b, c), (0.5 * a @ b.T + 1.5 * c).astype(np.int64))


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu"},
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
        {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 0.7},
    ],
)
def test_fused_gemm(rng, attributes):
    gemm = Operator("FusedGemm", opset=21, domain="com.microsoft", transA=1, alpha=0.5, **attributes)
    arguments = normal(rng, 6, 5), normal(rng, 6, 19), normal(rng, 19)
    assert_close(gemm(*arguments), gemm.oracle(*arguments))


def test_fused_gemm_refuses_what_is_no_activation(rng):
    with pytest.raises(Unsupported, match="Shape"):
        Operator("FusedGemm", domain="com.microsoft", activation="Shape")(normal(rng, 2, 2), normal(rng, 2, 2))


@pytest.mark.parametrize("flags", ["transA", "transB transBatchB", "transBatchA", "transA transBatchA transB"])
def test_fused_matmul(rng, flags):
    matmul = Operator("FusedMatMul", opset=21, domain="com.microsoft", alpha=0.5, **dict.fromkeys(flags.split(), 1))
    a, b = normal(rng, 3, 3, 3, 3), normal(rng, 3, 3, 3, 3)
    assert_close(matmul(a, b), matmul.oracle(a, b))


@pytest.mark.parametrize("groups", [3, 40])
def test_grouped_matmul(rng, groups):
    matmul, weights, bias = Operator("GroupedMatMul"), sample(rng, (groups, 6, 19)), sample(rng, (groups, 19))
    for tokens in 9, 0, 1:
        x, choices = sample(rng, (tokens, 6)), rng.integers(0, groups, (tokens, 2))
        assert_same(matmul(x, weights, choices, bias), np.einsum("mk,mskn->msn", x, weights[choices]) + bias[choices])
    for bad in -1, groups:
        with pytest.raises(InvalidArgument, match="out of range"):
            matmul(x, weights, np.array([[0, bad]]), bias)


def test_det():
    assert_same(Operator("Det")(np.float16([[[1, 2], [3, 4]]])), np.float16([-2]))
    with pytest.raises(InvalidArgument, match="square"):
        Operator("Det")(np.zeros((2, 3), np.float32))
