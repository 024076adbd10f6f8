"""Linear models and support vector machines."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64
from ...symbolic.expr import Expr, const, select
from ...symbolic.index import Index
from ...tensors.contraction import matmul
from ...tensors.tensor import Constant, Tensor, broadcastable, elementwise, reduce
from ...tensors.views import reshape
from ..math.activations import sigmoid
from ..tracer import Tracer
from .scores import as_rows, best_labels, class_labels, ml, real, transformed, two_sided


def _vectors(values: Sequence[float], count: int, x: Tensor) -> np.ndarray:
    """Cut `values` into `count` vectors, each as long as a row of `x`."""
    fits = count > 0 and len(values) % count == 0 and guards.equal(x.shape[1], len(values) // count)
    require(fits, f"{len(values)} values are not {count} vectors for an input of shape {guards.show(x.shape)}")
    return np.array(values, x.dtype).reshape(count, -1)


def _affine(x: Tensor, weights: np.ndarray, offsets: Sequence[float]) -> Tensor:
    """`weights` has a row for each output."""
    y = matmul(x, Constant(weights.T, x.dtype))
    return y + broadcastable(Constant(offsets, x.dtype), y.shape) if offsets else y


@ml("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    x = real(as_rows(x))
    return transformed(_affine(x, _vectors(coefficients, targets, x), intercepts), post_transform)


@ml("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    tracer: Tracer,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Any, Tensor]:
    x, labels = real(as_rows(x)), class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(coefficients) // max(guards.fixed(x.shape[1]), 1)
    scores = ranked = _affine(x, _vectors(coefficients, count, x), intercepts)
    if count == 1 and len(labels) == 2:
        ranked = two_sided(scores)
        scores = two_sided(scores, total=1) if post_transform in ("NONE", "PROBIT") else ranked
    elif count == 1:  # No second class is named, so the label is 0 or 1 by the score's sign.
        ranked, labels = two_sided(scores), np.array(["0", "1"] if classlabels_strings else [0, 1], labels.dtype)
    return best_labels(ranked, labels, tracer), transformed(scores, post_transform)


def _kernel_matrix(x: Tensor, vectors: np.ndarray, kernel: str, parameters: Sequence[float]) -> Tensor:
    """Evaluate the SVM's kernel function between each row and each support vector."""
    require(kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"{kernel!r} is not a kernel_type")
    require(len(parameters) in (0, 3), "kernel_params must be gamma, coef0 and degree")
    gamma, shift, degree = parameters or (0, 0, 0)
    if kernel == "RBF":  # expanding the square into products would cancel where the features are large
        columns = Constant(vectors.T.copy())

        def square(i: list[Index], feature: list[Index]) -> Expr:
            gap = x[i[0], feature[0]] - columns[feature[0], i[1]]
            return gap * gap

        return (reduce((x.shape[0], len(vectors)), [vectors.shape[1]], "add", square) * -gamma).apply("exp")
    products = _affine(x, vectors, ())
    if kernel == "LINEAR":
        return products
    scaled = products * gamma + shift
    return scaled.apply("pow", degree) if kernel == "POLY" else scaled.apply("tanh")


@ml("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Tensor:
    x = real(as_rows(x))
    if n_supports:
        x = _kernel_matrix(x, _vectors(support_vectors, n_supports, x), kernel_type, kernel_params)
    scores = _affine(x, _vectors(coefficients, 1, x), rho[:1])
    if one_class:
        return elementwise(lambda score: select(score > 0, const(1, F32), -1), scores)
    return transformed(scores, post_transform)


def _one_vs_one(coefficients: np.ndarray, vectors_per_class: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each pair of classes the support vectors' weights, and a row with 1 and -1 at the two classes."""
    owner = np.repeat(np.arange(len(vectors_per_class)), vectors_per_class)
    pairs = list(itertools.combinations(range(len(vectors_per_class)), 2))
    weights = [coefficients[b - 1] * (owner == a) + coefficients[a] * (owner == b) for a, b in pairs]
    classes = np.eye(len(vectors_per_class))
    return np.array(weights), np.array([classes[a] - classes[b] for a, b in pairs])


@ml("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    tracer: Tracer,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Any, Tensor]:
    x, labels = real(as_rows(x)), class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = _affine(x, _vectors(coefficients, classes, x), rho[:1])
        return best_labels(scores, labels, tracer), transformed(scores, post_transform)
    fits = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0
    require(fits, "vectors_per_class must have a count for each of two or more classes")
    similarities = _kernel_matrix(x, _vectors(support_vectors, sum(vectors_per_class), x), kernel_type, kernel_params)
    weights, sides = _one_vs_one(_vectors(coefficients, classes - 1, similarities), vectors_per_class)
    scores = _affine(similarities, weights, rho)
    # A class has the votes of the contests that it wins as the first, and of those that it does not lose as the second.
    votes = _affine((scores > 0).cast(F32), sides.T, list(range(classes)))
    best = best_labels(votes, labels, tracer)
    if prob_a:
        require(len(prob_a) == len(prob_b) == len(weights), "prob_a and prob_b need a value for each pair of classes")
        probabilities = sigmoid(-(scores * Constant(prob_a, x.dtype) + Constant(prob_b, x.dtype)))
        [coupled] = tracer.call(couple, [probabilities], 1, classes=classes)
        scores = reshape(coupled, (coupled.shape[0], classes))
    elif classes == 2:
        scores = two_sided(scores)
    return best, transformed(scores, post_transform)


def couple(probabilities: np.ndarray, *, classes: int) -> np.ndarray:
    """Derive class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It stops as early as LIBSVM does, so that the results are those that the trained model gave.
    """
    wins = np.zeros((len(probabilities), classes, classes))
    first, second = np.triu_indices(classes, 1)
    wins[:, first, second] = probabilities.astype(F64).clip(1e-7, 1 - 1e-7)
    wins[:, second, first] = 1 - wins[:, first, second]
    form = -wins * wins.transpose(0, 2, 1)
    form[:, range(classes), range(classes)] = (wins * wins).sum(1)
    p = np.full((len(probabilities), classes), 1 / classes)

    def gradient() -> np.ndarray:
        product = np.einsum("nij,nj->ni", form, p)
        return product - (product * p).sum(1, keepdims=True)

    for _ in range(100):
        unsettled = np.abs(gradient()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for c in range(classes):
            p[:, c] -= unsettled * gradient()[:, c] / form[:, c, c]
            p /= p.sum(1, keepdims=True)
    return p.astype(probabilities.dtype)
