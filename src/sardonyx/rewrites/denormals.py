"""Remove denormal weights, which some processors multiply tens of times more slowly than other numbers."""

from typing import override

import numpy as np
import onnx_ir as ir

from .rules import Rule
from .site import Declined, Site

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_DOMINANT = 2.0**-26  # Beside a weight of 2**100 times the smallest normal number, denormals cannot matter.
_CHUNK = 1 << 16  # Scanning this many elements at a time keeps the temporaries in the cache.


def _has_denormals(array: np.ndarray) -> bool:
    bits = array.ravel("K").view(np.uint32)
    # Doubling drops the sign, and a zero then wraps round to the top.
    return any((bits[start : start + _CHUNK] * 2 - 1).min() < (1 << 24) - 1 for start in range(0, bits.size, _CHUNK))


class DenormalWeightElimination(Rule):
    """Zeroes the denormal weights of a layer whose other weights dwarf them, as weight decay leaves behind."""

    op_types: tuple[str, ...] = ("Conv", "ConvTranspose", "Gemm", "MatMul")

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        value = node.inputs[1] if len(node.inputs) > 1 else None
        weights = site.constant(value)
        if value is None or weights.dtype != np.float32 or not _has_denormals(weights):
            raise Declined("it has no denormal weights")
        magnitudes = np.abs(weights)
        if not _DOMINANT <= magnitudes.max() < np.inf:
            raise Declined("its denormal weights may matter beside the others")
        cleaned = np.where(magnitudes < _SMALLEST_NORMAL, np.float32(0), weights)
        node.replace_input_with(1, site.add_constant(node, cleaned, value.name))
        site.release(value)
