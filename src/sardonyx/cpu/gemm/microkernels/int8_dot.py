"""Exact int32 sums of 8-bit codes, with an instruction that multiplies four bytes in each lane."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, override

import numpy as np

from ....llvm import dots
from ....llvm.values import Value
from ....plan.kernels import Gemm
from ....plan.memory import constant
from ....symbolic.dtypes import I8, I32, U8
from ..request import Request
from ..tile import Microkernel, registered
from .int16_dot import Int16Dot


@registered
@dataclass(frozen=True)
class Int8Dot(Int16Dot):
    """Holds both operands as bytes. Rows of the other signedness than the processor's are shifted by 128."""

    together: int = 4
    shift: int = 0
    is_baseline: ClassVar[bool] = False

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        if request.target.byte_dot and request.byte_codes is not None:
            row_type, shift = byte_rows(request)
            yield cls(row_type=row_type, shift=shift, speed=4, spare=0)

    @override
    def adapted(self, kernel: Gemm) -> Gemm:
        if not self.shift:
            return kernel
        assert isinstance(kernel.weights, np.ndarray)
        excess = constant(self.shift * kernel.weights.sum(axis=(-3, -2), dtype=I32))
        return replace(kernel, start=kernel.start - excess[(*kernel.axes[: kernel.batch_rank], kernel.axes[-1])])

    @override
    def encoded_fill(self, fill: int) -> int:
        return fill + self.shift

    @override
    def _encoded(self, codes: Value) -> Value:
        return (codes.bitcast(U8) ^ 0x80).bitcast(self.row_type)

    @override
    def dot(self, total: Value, x: Value, weights: Value) -> Value:
        return dots.add_quads(total, x, weights)


def byte_rows(request: Request) -> tuple[np.dtype, int]:
    """Returns the type in which the processor takes a row's codes, and what must be added to them for that."""
    row_type = I8 if request.target.byte_dot == "signed" else U8
    return row_type, 0 if request.kernel.runs[0].dtype == row_type else 128 if row_type == U8 else -128
