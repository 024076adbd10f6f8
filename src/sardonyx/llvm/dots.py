"""Dot products within each 32-bit lane. A word is an int32 that holds two int16 values or four bytes."""

from ..processors.target import Target
from ..symbolic.dtypes import I8, I16, I32
from .values import Value

# Each table is keyed by the number of words in a vector.
_FEATURES = {4: "sse4.2", 8: "avx2", 16: "avx512bw"}
_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or target.has("avxvnni")


def pairs(a: Value, b: Value) -> Value:
    """Returns the sum of each word's two int16 products."""
    k, width = a.function, a.width * a.dtype.itemsize // 4
    if k.target.has(_FEATURES.get(width, "")):
        return k.call(f"llvm.x86.{_PAIRS[width]}", I32, width, a.regrouped(I16), b.regrouped(I16), pure=True)
    products = a.regrouped(I16).cast(I32) * b.regrouped(I16).cast(I32)
    return products.shuffle(range(0, products.width, 2)) + products.shuffle(range(1, products.width, 2))


def added(total: Value, term: Value) -> Value:
    """Returns `total + term`. Empty assembly stops LLVM from reordering such sums, which would spill a tile."""
    k, result = total.function, total + term
    if k.target.architecture == "aarch64":
        text = f'call {result.type} asm sideeffect "", "=w,0"({result}) nounwind memory(none)'
        return k.effect(text, result.dtype, result.width)
    if not k.target.has(_FEATURES.get(result.width * result.dtype.itemsize // 4, "")):
        return result
    return k.effect(f'call {result.type} asm "", "=v,0"({result}) nounwind memory(none)', result.dtype, result.width)


def add_product(total: Value, a: Value, b: Value) -> Value:
    """Add `a * b` in the register of `total`. LLVM would reuse that of a dead factor, and so move the sums about."""
    k = total.function
    if not (k.target.has("fma") and k.target.has(_FEATURES.get(total.width, ""))):
        return a.fma(b, total)
    text = f'call {total.type} asm sideeffect "vfmadd231ps $3, $2, $0", "=v,0,v,v"({total}, {a}, {b})'
    return k.effect(f"{text} nounwind memory(none)", total.dtype, total.width)


def add_pairs(total: Value, a: Value, b: Value) -> Value:
    k, width = total.function, total.width
    if k.target.architecture == "aarch64":  # These become two smlal, which need no register for products.
        halves = ([words.regrouped(I16).shuffle(range(half, 2 * width, 2)) for words in (a, b)] for half in (0, 1))
        even, odd = (k.call("llvm.aarch64.neon.smull.v4i32", I32, width, *half, pure=True) for half in halves)
        return added(total + even, odd)
    if not _has_vnni(k.target):
        return added(total, pairs(a, b))
    operands = total, a.regrouped(I16), b.regrouped(I16)
    return k.call(f"llvm.x86.avx512.vpdpwssd.{32 * width}", I32, width, *operands, pure=True)


def add_quads(total: Value, first: Value, signed: Value) -> Value:
    """Add each word's four byte products to `total`. `first` is signed only if the target's `byte_dot` is."""
    k, width = total.function, total.width
    operands = total, first.regrouped(I8), signed.regrouped(I8)
    if _has_vnni(k.target):
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * width}", I32, width, *operands, pure=True)
    if k.target.has("dotprod"):
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, width, *operands, pure=True)
    for left, right in zip(_halves(first, k.target.byte_dot == "signed"), _halves(signed, True), strict=True):
        total = add_pairs(total, left, right)
    return total


def _halves(words: Value, signed: bool) -> tuple[Value, Value]:
    """Returns the even bytes and the odd bytes as int16."""
    x = words.regrouped(I16)
    return ((x << 8) >> 8, x >> 8) if signed else (x & 0xFF, (x >> 8) & 0xFF)


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """Sum each two byte products as int16. The caller guarantees that they fit, since x86 saturates."""
    k, width = unsigned.function, unsigned.width
    if k.target.has(_FEATURES.get(width, "")):
        operands = unsigned.regrouped(I8), signed.regrouped(I8)
        return k.call(f"llvm.x86.{_BYTE_PAIRS[width]}", I16, 2 * width, *operands, pure=True)
    even, odd = (a * b for a, b in zip(_halves(unsigned, False), _halves(signed, True), strict=True))
    return even + odd


def widened(halves: Value) -> Value:
    """Sum each two int16 values as int32."""
    return pairs(halves, halves.function.const(1, I16, halves.width))
