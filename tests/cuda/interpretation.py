"""Run a generated kernel in Triton's interpreter, with the card's arithmetic where the two differ."""

import contextlib
import functools
import math
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle, interpreter_builder

_TRIGONOMETRIC = "sin", "cos", "tan", "sinh", "cosh", "tanh"
# The interpreter has no libdevice. These are its functions by their meaning in C.
_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("ceil", "exp", "expm1", "floor", "fmod", "log", "log1p", "rint", "sqrt")},
    **{name: getattr(np, name) for name in _TRIGONOMETRIC},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _TRIGONOMETRIC},
    "pow": np.power,
    "erf": np.vectorize(math.erf),
    "normcdf": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
}
_FOLDS = {"fold_add": np.add, "fold_mul": np.multiply, "fold_min": np.minimum, "fold_max": np.maximum}
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_cast, _dot, _binary_op = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


def _extern(function, *operands):
    result = np.asarray(function(*(x.handle.data for x in operands)), operands[0].handle.data.dtype)
    shape = list(np.broadcast_shapes(*(tuple(map(int, x.shape)) for x in operands)))
    dtype = operands[0].dtype
    return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, shape) if shape else dtype)


def _rounding_cast(builder, x, target):
    """The interpreter truncates to bfloat16."""
    if x.dtype.scalar == tl.bfloat16:
        return TensorHandle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
    if target.scalar == tl.bfloat16:
        return TensorHandle(x.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return _cast(builder, x, target)


def _tensor_core_dot(builder, a, b, onto, precision, *rest):
    assert a.data.shape[1] >= 16
    if precision.name == "TF32" and a.dtype == tl.float32:
        a, b = (TensorHandle((x.data.view(np.int32) & -(1 << 13)).view(np.float32), x.dtype) for x in (a, b))
    return _dot(builder, a, b, onto, precision, *rest)


def _typed_binary_op(builder, a, b, function):
    """The interpreter gives a comparison the type of its operands."""
    result = _binary_op(builder, a, b, function)
    return TensorHandle(result.data.astype(bool), tl.int1) if function in _COMPARISONS else result


def _fold(reduction, operands):
    [x], function = operands, _FOLDS[reduction.combine_fn.__name__]
    data = x.handle.data
    return [reduction.to_tensor(function.reduce(data, reduction.axis, data.dtype, keepdims=True), x.dtype)]


@contextlib.contextmanager
def interpreting(check):
    """`check` is given the lowest address of each access, and the one past its highest."""

    def checked(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            check(int(addresses.min()), int(addresses.max()) + pointers.get_element_ty().primitive_bitwidth // 8)

    def load(builder, pointers, mask, *rest):
        checked(pointers, mask)
        return _load(builder, pointers, mask, *rest)

    def store(builder, pointers, value, mask, *rest):
        checked(pointers, mask)
        return _store(builder, pointers, value, mask, *rest)

    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl}))
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    methods = {"cast_impl": _rounding_cast, "create_dot": _tensor_core_dot, "binary_op": _typed_binary_op}
    try:
        with (
            mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store, **methods),
            mock.patch.object(ReduceOps, "apply_impl", _fold),
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        scope.restore()


def run(source, programs, words):
    """Inside `interpreting`. The programs run last first, since a card keeps to no order."""
    names = {"tl": tl, "triton": SimpleNamespace(jit=lambda function: function)}
    names["libdevice"] = SimpleNamespace(**{name: functools.partial(_extern, f) for name, f in _LIBDEVICE.items()})
    exec(source.text[source.text.index("@triton.jit") :], names)
    arguments = []
    for (_, kind), word in zip(source.signature, words, strict=True):
        dtype = tl.str_to_ty(kind, None)
        arguments.append(
            tl.tensor(TensorHandle(np.array([word], np.uint64 if kind[0] == "*" else np.int64), dtype), dtype)
        )
    interpreter_builder.set_grid_dim(programs, 1, 1)
    for program in reversed(range(programs)):
        interpreter_builder.set_grid_idx(program, 0, 0)
        names["kernel"](*arguments)
