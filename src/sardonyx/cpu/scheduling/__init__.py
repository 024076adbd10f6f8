"""Chooses each kernel's schedule from its sizes and the target's costs. Nothing else in `cpu` reads a hint."""

from ...codegen.schedule import Schedule
from ...plan.kernels import Gemm, Kernel, LoopNest, RowFusion, Stencil, TopKKernel, TreeWalkKernel
from ...processors.target import Target
from ..gemm.request import Request
from . import gemm, kernels, loops, winograd


def choose(kernel: Kernel, target: Target, optimizing: bool, fast: bool) -> Schedule:
    match kernel:
        case LoopNest():
            return loops.choose(kernel, target)
        case Gemm():
            request = Request(kernel, target, optimizing, fast)
            direct = gemm.microkernels(request)
            return winograd.choose(request, direct[0]) or gemm.choose(request, direct)
        case RowFusion():
            return kernels.row_fusion(kernel, target, optimizing)
        case Stencil():
            return kernels.stencil(kernel, target, optimizing)
        case TopKKernel():
            return kernels.top_k(kernel, target)
    assert isinstance(kernel, TreeWalkKernel)
    return kernels.tree_walk(kernel, target)
