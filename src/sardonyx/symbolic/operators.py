"""Python's operators, for everything that can apply the named functions of `functions`."""

from typing import Any, Self


class Operators:
    """A mixin that routes operators to `call`. `==` stays identity so that instances can be keys, so use `equals`."""

    __array_ufunc__ = None  # NumPy's scalars then defer to our operators.

    def call(self, function: str, *operands: Any) -> Self:
        """Apply `function` to `operands`, of which `self` is one."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise TypeError("this value is not known while compiling")

    def __add__(self, other: Any) -> Self:
        return self.call("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.call("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.call("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.call("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.call("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.call("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.call("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.call("div", other, self)

    def __neg__(self) -> Self:
        return self.call("neg", self)

    def __abs__(self) -> Self:
        return self.call("abs", self)

    def __lt__(self, other: Any) -> Self:
        return self.call("less", self, other)

    def __le__(self, other: Any) -> Self:
        return self.call("less_equal", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.call("less", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.call("less_equal", other, self)

    def __and__(self, other: Any) -> Self:
        return self.call("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.call("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.call("xor", self, other)

    def __invert__(self) -> Self:
        return self.call("not", self)

    def __lshift__(self, other: Any) -> Self:
        return self.call("shift_left", self, other)

    def __rshift__(self, other: Any) -> Self:
        return self.call("shift_right", self, other)

    def equals(self, other: Any) -> Self:
        return self.call("equal", self, other)

    def is_nan(self) -> Self:
        return ~self.equals(self)

    def min(self, other: Any) -> Self:
        """Returns the lesser value, or NaN if either is NaN."""
        return self.call("min", self, other)

    def max(self, other: Any) -> Self:
        """Returns the greater value, or NaN if either is NaN."""
        return self.call("max", self, other)

    def apply(self, function: str, *others: Any) -> Self:
        """Apply a function by name, as in `x.apply("exp")` or `x.apply("pow", y)`."""
        return self.call(function, self, *others)
