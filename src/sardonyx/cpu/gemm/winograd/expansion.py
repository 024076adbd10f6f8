"""Weights that are transformed as they are used. With many tiles that costs little, and spares most of their memory."""

import itertools

import numpy as np

from ....llvm.builder import Lanes
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.memory import Buffer, allocate, constant
from ....symbolic.dtypes import F32
from ....symbolic.index import Index, dense_strides, flatten
from ..microkernels.fast_inner_product import FastInnerProduct
from .layer import Layer


def expand(k: TaskFunction, layer: Layer, bundle: Index, line: Index, panel: Index) -> Buffer:
    """Transforms one panel for each plane of a line, into this thread's scratch."""
    down, across, tile, microkernel = layer.down, layer.across, layer.tile, layer.microkernel
    lanes = Lanes(tile.lanes)
    assert layer.kernel.originals and layer.scales
    (gains, norms), first = layer.scales, panel * tile.columns
    planes = allocate((across.n, microkernel.size(layer.channels, tile.columns)), F32, spaced=True, scratch=True)
    # The inner product wants every column of every plane to have a norm of about 1.
    is_paired = isinstance(microkernel, FastInnerProduct)
    sizes = [np.linalg.norm(t.for_weights, axis=1) / t.r**0.5 if is_paired else np.ones(t.n) for t in (down, across)]
    matrix = constant((down.for_weights / sizes[0][:, None]).astype(F32))

    for d in k.loop(0, layer.channels):
        gain = k.pointer(gains, [bundle * layer.channels + d]).load()
        factors = [k.pointer(matrix, (line, i)).load(invariant=True) * gain for i in range(down.r)]
        for column in k.loop(0, tile.columns, tile.lanes):
            taps: list[Value] = []
            for j, i in itertools.product(range(across.r), range(down.r)):  # Each column of taps is summed down.
                tap = flatten(layer.tap(0, i, j), dense_strides(layer.window.kernel))
                place = bundle, panel, (tap * layer.channels + d) * tile.columns + column
                weight = k.pointer(layer.kernel.originals, place).load(lanes)
                taps.append(weight.fma(factors[i], taps.pop()) if i else weight * factors[0])
            if is_paired:
                taps = [x * k.pointer(norms, (bundle, 1, first + column)).load(lanes) for x in taps]
            for j, value in enumerate(across.spread(taps, 1 / sizes[1])):
                k.pointer(planes, (j, d * tile.columns + column)).store(value)
    if isinstance(microkernel, FastInnerProduct):
        size = constant(np.outer(*sizes).astype(F32))
        for plane in k.loop(0, across.n):
            own = k.pointer(norms, (bundle, 0, first))
            microkernel.annotate(k, tile, k.pointer(planes, (plane, 0)), own, k.pointer(size, (line, plane)).load())
    return planes
