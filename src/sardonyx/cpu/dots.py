"""Dot products within each 32-bit lane. A word is an int32 that holds two int16 values or four bytes."""

from __future__ import annotations

from ..plan.dtypes import I8, I16, I32
from .values import Value

_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def pairs(a: Value, b: Value) -> Value:
    """Each word's two int16 products, summed. LLVM knows this form as one instruction."""
    products = a.regrouped(I16).cast(I32) * b.regrouped(I16).cast(I32)
    return products.shuffle(range(0, products.width, 2)) + products.shuffle(range(1, products.width, 2))


def add_quads(total: Value, first: Value, signed: Value) -> Value:
    """`total` plus each word's four byte products. The bytes of `first` are unsigned unless the target's are not."""
    k, width = total.function, total.width
    operands = total, first.regrouped(I8), signed.regrouped(I8)
    if k.target.has("avx512vnni") or k.target.has("avxvnni"):
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * width}", I32, width, *operands, pure=True)
    if k.target.has("dotprod"):
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, width, *operands, pure=True)
    for left, right in zip(_halves(first, k.target.byte_dot == "signed"), _halves(signed, True), strict=True):
        total += pairs(left, right)
    return total


def _halves(words: Value, signed: bool) -> tuple[Value, Value]:
    """The even bytes and the odd bytes, as int16."""
    x = words.regrouped(I16)
    return ((x << 8) >> 8, x >> 8) if signed else (x & 0xFF, (x >> 8) & 0xFF)


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """Each two byte products, summed as int16. The caller knows that they fit: x86 saturates."""
    k, width = unsigned.function, unsigned.width
    if k.target.has({4: "sse4.2", 8: "avx2", 16: "avx512bw"}.get(width, "")):
        operands = unsigned.regrouped(I8), signed.regrouped(I8)
        return k.call(f"llvm.x86.{_BYTE_PAIRS[width]}", I16, 2 * width, *operands, pure=True)
    even, odd = (a * b for a, b in zip(_halves(unsigned, False), _halves(signed, True), strict=True))
    return even + odd


def widened(halves: Value) -> Value:
    """Each two int16 values, summed as int32."""
    k, width = halves.function, halves.width
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}.get(width)
    if k.target.has({8: "sse4.2", 16: "avx2", 32: "avx512bw"}.get(width, "")):
        return k.call(f"llvm.x86.{name}", I32, width // 2, halves, k.const(1, I16, width), pure=True)
    return pairs(halves, k.const(1, I16, width))
