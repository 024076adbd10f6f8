"""The preprocessing and map operators of `ai.onnx.ml`. A map is a `dict`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import require
from ...maps import typed_map
from ...runtime.system.resources import require_memory
from ...symbolic.dtypes import F32, I64, STRING, is_float
from ...symbolic.expr import Expr, select
from ...symbolic.index import product
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Constant, Tensor, broadcastable, elementwise
from ...tensors.views import concat, pad, reshape
from ..array.indexing import gather
from ..registry import forwards
from ..tracer import Tracer
from .lookup import look_up, lookup_table, positions_table
from .scores import as_rows, class_labels, ml, real


def _per_feature(values: Sequence[float], x: Tensor) -> Tensor:
    """Returns a constant that broadcasts against `x`, from one value for each feature or one for all."""
    return broadcastable(Constant(np.squeeze(values), x.dtype), x.shape)


@ml("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = real(x)
    return ((x - _per_feature(offset, x)) * _per_feature(scale, x)).cast(F32)


@ml("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    require(norm in ("MAX", "L1", "L2"), f"{norm!r} is not a norm")
    rows = real(as_rows(x))
    if norm == "L2":
        divisors = reduce_axes(rows * rows, "add", [1]).apply("sqrt")
    else:
        divisors = reduce_axes(rows, "max", [1]) if norm == "MAX" else reduce_axes(abs(rows), "add", [1])
    return reshape(elementwise(lambda v, d: select(d.equals(0), v, v / d), rows, divisors).cast(F32), x.shape)


@ml("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0) -> Tensor:
    return (real(x) > threshold).cast(x.dtype)


@ml("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    floats = is_float(x.dtype)
    values = imputed_value_floats if floats else imputed_value_int64s
    missing = replaced_value_float if floats else replaced_value_int64
    require(bool(values), f"it has no imputed values for {x.dtype}")

    def imputed(value: Expr, substitute: Expr) -> Expr:
        return select(value.is_nan() if np.isnan(missing) else value.equals(missing), substitute, value)

    return elementwise(imputed, x, _per_feature(values, x))


@ml("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    rows = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return gather(rows, reshape(indices, [indices.size]), axis=-1)


@ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    require(len(inputs) == len(inputdimensions) > 0, "it needs one of inputdimensions for each input")
    rows = (reshape(x, (x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, x.size)).cast(F32) for x in inputs)
    return concat([pad(x, (0, 0), (0, n - x.shape[1]), 0) for x, n in zip(rows, inputdimensions, strict=True)], 1)


def _holds_numbers(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype != STRING


def _map_categories(
    x: Any,
    integers: Sequence[int],
    strings: Sequence[str],
    *,
    tracer: Tracer,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Any:
    numbers, names = np.array(integers, I64), np.array(strings, STRING)
    sides = (numbers, names, default_string) if _holds_numbers(x) else (names, numbers, default_int64)
    return tracer.call(look_up, [x], 1, **lookup_table(*sides))[0]


@ml("CategoryMapper")
@forwards(_map_categories)
def category_mapper(x: Any, *, cats_int64s: Sequence[int], cats_strings: Sequence[str], **attributes: Any) -> Any:
    return _map_categories(x, cats_int64s, cats_strings, **attributes)


@ml("LabelEncoder")
@forwards(_map_categories)
def label_encoder_1(x: Any, *, classes_strings: Sequence[str], **attributes: Any) -> Any:
    return _map_categories(x, range(len(classes_strings)), classes_strings, **attributes)


def _given(name: str, tensor: np.ndarray | None, *lists: Sequence[Any] | None) -> np.ndarray:
    """Returns an attribute that may be given as a tensor, or as a list of floats, integers or strings."""
    forms = [
        np.array(items, dtype) for items, dtype in zip(lists, (F32, I64, STRING), strict=True) if items is not None
    ]
    forms += [] if tensor is None else [tensor]
    require(len(forms) == 1, f"it needs {name} of exactly one type")
    return forms[0]


@ml("LabelEncoder", since=2)
def label_encoder(
    x: Any,
    *,
    tracer: Tracer,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_strings: Sequence[str] | None = None,
    keys_tensor: np.ndarray | None = None,
    values_floats: Sequence[float] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_strings: Sequence[str] | None = None,
    values_tensor: np.ndarray | None = None,
) -> Any:
    keys = _given("keys", keys_tensor, keys_floats, keys_int64s, keys_strings)
    values = _given("values", values_tensor, values_floats, values_int64s, values_strings)
    default: Any = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        require(
            default_tensor.size == 1 and default_tensor.dtype == values.dtype, "its default does not fit its values"
        )
        default = default_tensor.item()
    return tracer.call(look_up, [x], 1, **lookup_table(keys, values, default))[0]


@ml("OneHotEncoder")
def one_hot_encoder(
    x: Any, *, tracer: Tracer, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Any:
    categories = class_labels(cats_int64s, cats_strings)
    settings = {"table": positions_table(categories), "count": len(categories), "strict": not zeros}
    return tracer.call(mark_categories, [x.cast(I64) if _holds_numbers(x) else x], 1, **settings)[0]


def mark_categories(x: np.ndarray, *, table: dict[str, np.ndarray], count: int, strict: bool) -> np.ndarray:
    places = look_up(x, **table)
    require(not strict or places.min(initial=0) >= 0, f"{x[places < 0][:1].tolist()} is not among its categories")
    return (places[..., None] == np.arange(count)).astype(F32)


@ml("ZipMap", host=True)
def zip_map(
    x: np.ndarray, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    fits = x.ndim in (1, 2) and x.shape[-1] == len(labels)
    require(fits, f"an input of shape {list(x.shape)} does not fit {len(labels)} class labels")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@ml("DictVectorizer", host=True)
def dict_vectorizer(
    x: Any, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> np.ndarray:
    vocabulary: Sequence[Any] = string_vocabulary or int64_vocabulary
    x = typed_map(x)
    return np.array([[x.get(key, "" if x.dtype == STRING else 0) for key in vocabulary]], x.dtype)


@ml("CastMap", host=True)
def cast_map(x: Any, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> np.ndarray:
    dtypes = {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": STRING}
    require(cast_to in dtypes and map_form in ("DENSE", "SPARSE"), f"it cannot cast {cast_to!r} in form {map_form!r}")
    x, dtype = typed_map(x), dtypes[cast_to]
    keys = np.array(sorted(x), I64)
    values = np.array([x[key] for key in keys.tolist()], x.dtype)
    if dtype == STRING and values.dtype != STRING:
        values = np.char.mod("%f", values)
    if map_form == "DENSE":
        return values.astype(dtype)[None]
    require(keys.min(initial=0) >= 0, "a key cannot be negative")
    require_memory(8 * max_map)
    row = np.full((1, max_map), "0.f" if dtype == STRING else 0, dtype)  # ONNX Runtime's filler
    row[0, keys[keys < max_map]] = values[keys < max_map].astype(dtype)
    return row
