"""A tile's sums become outputs."""

import math

import numpy as np

from ....llvm.elements import Elements, cost
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.memory import Buffer
from ....symbolic.dtypes import I32
from ....symbolic.index import Index
from .direct import copy_out
from .layer import Layer


def finish(
    k: TaskFunction, layer: Layer, bundle: Index, tile: Index, products: Buffer, row: Index, is_direct: Value | None
) -> None:
    """Stores one tile's outputs. A row of `products` holds its planes, or else its direct sums."""
    sums = layer.output_room()
    for direct in [False] if is_direct is None else k.either(is_direct):
        if direct:
            copy_out(k, layer, products, row, sums)
        else:
            layer.transform_output(k, products, row, sums)
    image, origin = layer.origin(k, tile)
    vectors = 4 if is_direct is None else 2 if cost(layer.kernel.store.value) > 16 else 1
    width = k.target.lanes * (vectors if layer.filters >= vectors * k.target.lanes else 1)
    axes, pixels, gain = layer.kernel.axes, layer.as_pixels(sums), math.prod(t.gain for t in layer.transforms)
    for place in k.grid([(0, side) for side in layer.sides(origin)]):
        pixel = [start + step * d for start, step, d in zip(origin, place, layer.window.dilations, strict=True)]
        for f, lanes in k.vector_loop(0, layer.filters, width):
            position = dict(zip(axes, (bundle, image, *pixel, f), strict=True))
            value = k.pointer(pixels, (*place, f)).load(lanes)
            if gain > 1:  # An odd factor has an inverse modulo 2**32.
                even = gain & -gain
                inverse = np.uint32(pow(gain // even, -1, 2**32)).view(I32)
                value = (value if gain == even else value * inverse) >> even.bit_length() - 1
            value += Elements(k, position, axes[-1], lanes)(layer.kernel.start)
            if layer.schedule.prefetches_outputs:
                coming = position | {axes[-2]: pixel[-1] + layer.spacing}
                Elements(k, coming).prefetch(layer.kernel.store, lanes.width)
            Elements(k, position, axes[-1], lanes, value).store(layer.kernel.store)
