"""The values of the kernel language, and the instructions that compute them."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np

from ..errors import Unsupported
from ..processors.target import Target
from ..symbolic.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U16, U32, is_integer
from ..symbolic.operators import Operators

POINTER = np.dtype("V8")
_FLOAT16_REBIAS = (127 - 15) << 23
_NAMED_TYPES = {F32: "float", F64: "double", BOOL: "i1", POINTER: "ptr"}


@functools.cache
def type_name(dtype: np.dtype, width: int = 1) -> str:
    """Returns LLVM's name for a type. Types with no arithmetic, 16-bit floats included, are carried as integers."""
    scalar = _NAMED_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


def suffix(dtype: np.dtype, width: int = 1) -> str:
    """Returns a type as the names of intrinsics spell it."""
    scalar = "p0" if dtype == POINTER else f"f{8 * dtype.itemsize}" if dtype in (F32, F64) else type_name(dtype)
    return scalar if width == 1 else f"v{width}{scalar}"


def literal(value: Any, dtype: np.dtype) -> str:
    if dtype is I64:
        return str(value)
    if dtype in (F32, F64):
        return "0x" + struct.pack(">d", dtype.type(value)).hex()
    if dtype == BOOL:
        return "true" if value else "false"
    return str(np.asarray(value, dtype).view(f"i{dtype.itemsize}"))


@dataclass(eq=False)
class Scope:
    """The body of a function, loop or branch. `known` maps the text of each pure instruction to its result."""

    depth: int
    conditional: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Emitter:
    """Writes instructions into nested scopes. This is the part of a `builder.Function` that values need."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._scopes = [Scope(0)]
        self._numbers = itertools.count()

    def write(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def _define(self, scope: Scope, text: str, dtype: np.dtype, width: int) -> Value:
        value = Value(self, f"%v{next(self._numbers)}", dtype, width, scope)
        scope.lines.append(f"{value.name} = {text}")
        return value

    def effect(self, text: str, dtype: np.dtype, width: int = 1) -> Value:
        return self._define(self._scopes[-1], text, dtype, width)

    def pure(self, text: str, dtype: np.dtype, width: int, *operands: Value, reads: bool = False) -> Value:
        """Write an instruction with no effect once, in the outermost scope that has all its operands."""
        depth = max([operand.scope.depth for operand in operands])
        if reads:  # A load may not leave a condition, which may be what makes its address valid.
            depth = max([depth, *(scope.depth for scope in self._scopes if scope.conditional)])
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = self._define(scope, text, dtype, width)
        value = scope.known[text]
        return value if value.dtype == dtype else Value(self, value.name, dtype, width, scope)

    def in_entry(self, allocation: str) -> Value:
        value = Value(self, f"%v{next(self._numbers)}", POINTER, 1, self._scopes[0])
        self._scopes[0].lines.insert(0, f"{value.name} = {allocation}")
        return value

    def stack_bytes(self, count: int) -> Value:
        return self.in_entry(f"alloca [{count} x i8], align 64")

    def call(
        self, callee: str | Value, dtype: np.dtype | None, width: int, *arguments: Value, pure: bool = False
    ) -> Value:
        result = "void" if dtype is None else type_name(dtype, width)
        if isinstance(callee, str):
            self.declarations[callee] = f"declare {result} @{callee}({', '.join(x.type for x in arguments)})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {result} {name}({', '.join(map(str, arguments))})"
        if dtype is None:
            self.write(text)
            return self.const(0)
        return self.pure(text, dtype, width, *arguments) if pure else self.effect(text, dtype, width)

    def const(self, value: Any, dtype: np.dtype = I64, width: int = 1) -> Value:
        text = literal(value, dtype)
        text = text if width == 1 else f"splat ({type_name(dtype)} {text})"
        return Value(self, text, dtype, width, self._scopes[0], value)

    def zeros(self, dtype: np.dtype, width: int = 1) -> Value:
        return Value(self, "zeroinitializer", dtype, width, self._scopes[0])

    def ramp(self, width: int, dtype: np.dtype, step: int = 1) -> Value:
        """Returns the vector of 0, step, 2 * step and so on."""
        lanes = ", ".join(f"{type_name(dtype)} {lane * step}" for lane in range(width))
        return Value(self, f"<{lanes}>" if width > 1 else "0", dtype, width, self._scopes[0])

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def _nested(self, conditional: bool) -> Iterator[None]:
        self._scopes.append(Scope(len(self._scopes), conditional))
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines

    def _branch(self, condition: Value, otherwise: str) -> None:
        taken = self._label()
        self.write(f"br {condition}, label %{taken}, label %{otherwise}\n{taken}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        done = self._label()
        with self._nested(conditional=True):
            self._branch(condition, done)
            yield
            self.write(f"br label %{done}\n{done}:")


class Value(Operators):
    """A scalar or a vector. Scalars and plain numbers beside a vector are spread over its lanes."""

    def __init__(
        self, function: Emitter, name: str, dtype: np.dtype, width: int, scope: Scope, constant: Any = None
    ) -> None:
        self.function, self.name, self.scope, self.constant = function, name, scope, constant
        self.dtype, self.width = dtype, width
        self.type = type_name(dtype, width)

    @override
    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _make(self, text: str, *others: Value, dtype: np.dtype | None = None, width: int | None = None) -> Value:
        return self.function.pure(text, self.dtype if dtype is None else dtype, width or self.width, self, *others)

    def _alike(self, operands: Sequence[Any], width: int = 1) -> list[Value]:
        values = [x if isinstance(x, Value) else self.function.const(x, self.dtype) for x in operands]
        width = max(width, *(value.width for value in values))
        return [value.spread(width) for value in values]

    def intrinsic(self, name: str, *others: Any) -> Value:
        operands = self._alike((self, *others))
        dtype, width = operands[0].dtype, operands[0].width
        return self.function.call(f"llvm.{name}.{suffix(dtype, width)}", dtype, width, *operands, pure=True)

    @override
    def call(self, function: str, *operands: Any) -> Value:
        values = self._alike(operands)
        a, b = values[0], values[-1]
        floating, signed = a.dtype in (F32, F64), a.dtype.kind == "i"
        match function:
            case "less" | "less_equal" | "equal":
                test = {"less": "lt", "less_equal": "le", "equal": "eq"}[function]
                test = f"fcmp o{test}" if floating else f"icmp {'' if test == 'eq' else 's' if signed else 'u'}{test}"
                return a._make(f"{test} {a}, {b.name}", b, dtype=BOOL)
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return a._make(f"{'f' * floating}{function} {a}, {b.name}", b)
            case "div" | "rem":
                return a._make(f"f{function} {a}, {b.name}", b) if floating else a._integer_division(function, b)
            case "min" | "max":
                return a._extreme(function, b)
            case "neg":
                return a._make(f"fneg {a}") if floating else 0 - a
            case "abs":
                return a.intrinsic("fabs") if floating else a.max(-a) if signed else a
            case "not":
                return a ^ ~np.zeros((), a.dtype)
            case "shift_left" | "shift_right":
                return a._shift(function, b)
            case "sqrt" | "floor" | "ceil":
                return a.intrinsic(function)
            case "round":
                return a.intrinsic("roundeven")
        raise AssertionError(f"{function} is not an instruction")

    def _integer_division(self, function: str, divisor: Value) -> Value:
        """Divide without ever trapping. A zero divisor gives some value, and the minimum over -1 wraps."""
        if self.dtype.kind == "u":
            safe = divisor if divisor.constant else divisor.max(1)
            return self._make(f"u{function} {self}, {safe.name}", safe)
        if divisor.constant not in (None, 0, -1):
            return self._make(f"s{function} {self}, {divisor.name}", divisor)
        minus_one = divisor.equals(-1)
        safe = (minus_one | divisor.equals(0)).choose(1, divisor)
        result = self._make(f"s{function} {self}, {safe.name}", safe)
        return minus_one.choose(-result, result)

    def _extreme(self, function: str, other: Value) -> Value:
        if self.dtype not in (F32, F64):
            return self.intrinsic(f"{'s' if self.dtype.kind == 'i' else 'u'}{function}", other)
        a, b = (other, self) if self.constant is not None else (self, other)
        picked = (a < b if function == "max" else b < a).choose(b, a)  # This single instruction keeps a NaN in `a`.
        if b.constant is not None and not math.isnan(b.constant):
            return picked
        bits = np.dtype(f"i{self.dtype.itemsize}")
        return (picked.bitcast(bits) | -b.is_nan().cast(bits)).bitcast(self.dtype)

    def _shift(self, function: str, amount: Value) -> Value:
        bits, arithmetic = 8 * self.dtype.itemsize, function == "shift_right" and self.dtype.kind == "i"
        instruction = "shl" if function == "shift_left" else "ashr" if arithmetic else "lshr"
        shifted = self._make(f"{instruction} {self}, {amount.name}", amount)
        if amount.constant is not None and 0 <= amount.constant < bits:
            return shifted
        in_range = amount.bitcast(np.dtype(f"u{bits // 8}")) < bits  # LLVM makes a longer shift poison.
        return in_range.choose(shifted, self >> (bits - 1) if arithmetic else 0)

    def fma(self, factor: Any, addend: Any) -> Value:
        """Returns `self * factor + addend`, rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend) if self.dtype in (F32, F64) else self * factor + addend

    def choose(self, then: Any, otherwise: Any) -> Value:
        a, b = (then if isinstance(then, Value) else otherwise)._alike((then, otherwise), self.width)
        condition = self.spread(a.width)
        return a._make(f"select {condition}, {a}, {b}", condition, b)

    def bitcast(self, dtype: np.dtype) -> Value:
        if type_name(dtype, self.width) == self.type:
            return Value(self.function, self.name, dtype, self.width, self.scope)
        return self.convert("bitcast", dtype)

    def regrouped(self, dtype: np.dtype) -> Value:
        """Returns the same bits as another type, with as many lanes as they fill."""
        width = self.width * self.dtype.itemsize // dtype.itemsize
        if width == self.width:
            return self.bitcast(dtype)
        return self._make(f"bitcast {self} to {type_name(dtype, width)}", dtype=dtype, width=width)

    def nearest(self) -> Value:
        """Round to the nearest int32, with ties to even. Out of range it gives some value."""
        target = self.function.target
        if target.architecture == "x86_64" and not target.has("avx2"):
            return self.apply("round").cast(I32)  # LLVM would give SSE's cvtps2dq an unaligned address.
        name = f"llvm.lrint.{suffix(I32, self.width)}.{suffix(self.dtype, self.width)}"
        return self.function.call(name, I32, self.width, self, pure=True)

    def convert(self, instruction: str, dtype: np.dtype) -> Value:
        return self._make(f"{instruction} {self} to {type_name(dtype, self.width)}", dtype=dtype)

    def cast(self, dtype: np.dtype) -> Value:
        source = self.dtype
        if dtype == source:
            return self
        if {source, dtype} in ({F32, F16}, {F32, BF16}):
            return self._widen() if dtype == F32 else self._narrow(dtype)
        if not all(t in (F32, F64, BOOL) or is_integer(t) for t in (source, dtype)):
            raise Unsupported(f"there is no cast from {source} to {dtype}")
        if dtype == BOOL:
            return ~self.equals(0)
        if dtype.kind == "f":
            resize = "fpext" if dtype == F64 else "fptrunc"
            return self.convert({"f": resize, "i": "sitofp"}.get(source.kind, "uitofp"), dtype)
        if source.kind == "f":
            wide = I32 if dtype.itemsize < 4 or dtype == I32 else I64 if dtype == U32 else dtype
            whole = self.convert("fptosi" if wide.kind == "i" else "fptoui", wide)
            return whole._make(f"freeze {whole}").cast(dtype)  # Out of range gives some value, and not poison.
        if source != BOOL and source.itemsize == dtype.itemsize:
            return self.bitcast(dtype)
        extension = "sext" if source.kind == "i" else "zext"
        return self.convert("trunc" if source.itemsize > dtype.itemsize else extension, dtype)

    def _half_type(self) -> str:
        return self.type.replace("float", "half").replace("i16", "half")

    def _widen(self) -> Value:
        if self.dtype == BF16:
            return (self.bitcast(U16).cast(U32) << 16).bitcast(F32)
        if not self.function.target.converts_float16:
            return _float16_from_bits(self.bitcast(U16).cast(I32))
        half = self._make(f"bitcast {self} to {self._half_type()}")
        return half._make(f"fpext {self._half_type()} {half.name} to {type_name(F32, self.width)}", dtype=F32)

    def _narrow(self, dtype: np.dtype) -> Value:
        if dtype == BF16:
            bits = self.bitcast(U32)
            rounded = self.is_nan().choose(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
            return (rounded >> 16).cast(U16).bitcast(BF16)
        if not self.function.target.converts_float16:
            return _float16_bits(self).cast(U16).bitcast(F16)
        half = self._make(f"fptrunc {self} to {self._half_type()}")
        return half._make(f"bitcast {self._half_type()} {half.name} to {type_name(F16, self.width)}", dtype=F16)

    def spread(self, width: int) -> Value:
        """Broadcast a scalar to every lane."""
        if self.width == width:
            return self
        assert self.width == 1, "vectors of different widths"
        if self.constant is not None:
            return self.function.const(self.constant, self.dtype, width)
        first = self._make(f"insertelement {type_name(self.dtype, width)} poison, {self}, i32 0", width=width)
        return first.shuffle([0] * width)

    def at(self, lane: Value) -> Value:
        """Extract a lane whose number is known only at run time."""
        return self._make(f"extractelement {self}, {lane}", lane, width=1)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick the given lanes from this vector followed by `other`."""
        if len(lanes) == 1 and other is None:
            return self.lane(lanes[0])
        other = self if other is None else other
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        return self._make(f"shufflevector {self}, {other}, <{len(lanes)} x i32> <{mask}>", other, width=len(lanes))

    def resized(self, width: int) -> Value:
        """Returns the first `width` lanes. Any new lanes repeat the first."""
        if self.width in (1, width):
            return self.spread(width)
        return self.shuffle([lane if lane < self.width else 0 for lane in range(width)])

    def padded(self, width: int) -> Value:
        """Returns the first `width` lanes. Any new lanes are zero."""
        if self.width == width:
            return self
        return (self.function.ramp(width, I32) < self.width).choose(self.resized(width), 0)

    def lane(self, lane: int) -> Value:
        return self if self.width == 1 else self._make(f"extractelement {self}, i32 {lane}", width=1)

    def fold(self, combine: str, width: int = 1) -> Value:
        """Reduce all lanes to a scalar, in a fixed order. A power of two of them may stop at `width` lanes."""
        if self.width <= width:
            return self
        half = self.width // 2
        result = self.shuffle(range(half)).apply(combine, self.shuffle(range(half, 2 * half))).fold(combine, width)
        return result.apply(combine, self.lane(2 * half)) if self.width % 2 else result

    def any(self) -> Value:
        if self.width == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.v{self.width}i1", BOOL, 1, self, pure=True)


def _float16_from_bits(bits: Value) -> Value:
    """Widen float16 without an instruction for it. LLVM would call a runtime library that the process may lack."""
    size = bits & 0x7FFF
    normal = (size << 13) + _FLOAT16_REBIAS
    normal = (size < 0x7C00).choose(normal, normal + _FLOAT16_REBIAS)
    denormal = (size.cast(F32) * 2.0**-24).bitcast(I32)
    return ((size < 0x400).choose(denormal, normal) | ((bits ^ size) << 16)).bitcast(F32)


def _float16_bits(x: Value) -> Value:
    size = abs(x).bitcast(I32)
    normal = ((size - _FLOAT16_REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13).min(0x7C00)
    denormal = (abs(x) + 0.5).bitcast(I32) & 0x7FF  # The last place of 0.5 is that of float16's denormals.
    code = x.is_nan().choose(0x7E00, (abs(x) < 2.0**-14).choose(denormal, normal))
    return code | ((x.bitcast(I32) >> 16) & 0x8000)


def gather_lanes(scalars: Sequence[Value]) -> Value:
    result = scalars[0].spread(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        result = result._make(f"insertelement {result}, {scalar}, i32 {lane}", scalar)
    return result


def lane_sums(vectors: Sequence[Value]) -> Value:
    """Returns a vector that holds the sum of each vector's lanes. Each round merges two vectors into one."""
    count, width = len(vectors), vectors[0].width
    for _ in range(width.bit_length() - 1):
        pairs = [(pair[0], pair[-1]) for pair in itertools.batched(vectors, 2)]
        vectors = [a.shuffle(range(0, 2 * width, 2), b) + a.shuffle(range(1, 2 * width, 2), b) for a, b in pairs]
    while len(vectors) > 1:
        vectors = [pair[0].shuffle(range(2 * pair[0].width), pair[-1]) for pair in itertools.batched(vectors, 2)]
    return vectors[0].resized(count)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors. Each round swaps one bit of the row's number with that bit of the lane's."""
    rows, width = list(rows), len(rows)
    for bit in (1 << n for n in range(width.bit_length() - 1)):
        for low in (row for row in range(width) if not row & bit):
            a, b = rows[low], rows[low | bit]
            rows[low] = a.shuffle([width + lane - bit if lane & bit else lane for lane in range(width)], b)
            rows[low | bit] = a.shuffle([width + lane if lane & bit else lane + bit for lane in range(width)], b)
    return rows
