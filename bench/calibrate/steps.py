"""Measures the cost of a step and of the passes around a product, by solving the schedulers' formulas for them.

Each figure comes from the difference between two models, so that the cost of a launch cancels.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

from sardonyx.codegen.schedule import Schedule
from sardonyx.cpu.gemm.microkernels.fast_inner_product import FastInnerProduct, fast_inner_product
from sardonyx.cpu.gemm.request import Request
from sardonyx.cpu.gemm.tile import Microkernel
from sardonyx.cpu.gemm.winograd.toom_cook import Transform
from sardonyx.cpu.schedules import WinogradSchedule
from sardonyx.cpu.scheduling import gemm, winograd
from sardonyx.cpu.scheduling.tiles import choose_tile
from sardonyx.processors.target import Target

from .layers import Chain, convolutions, products
from .timing import Finding, fastest, interleaved, two_digits

_F43 = Transform(4, 3)
_PLANES, _CHANNELS = _F43.n**2, 64
_PROFILES = 20


def measure(target: Target, hertz: float, threads: int, rounds: int) -> Iterator[Finding]:
    if threads > 1:
        yield _step(target, hertz, threads, rounds)
    yield _encoding(target, hertz, rounds)
    yield from _winograd(target, hertz, rounds)


def _step(target: Target, hertz: float, threads: int, rounds: int) -> Finding:
    few, many = 2, 34
    models = [convolutions(16 * threads, 32, 32, count=count, groups=32) for count in (few, many)]
    trials = [partial(fastest, model.runner(target, n)) for n in (1, threads) for model in models]
    alone_few, alone_many, shared_few, shared_many = interleaved(trials, rounds).min(0) * hertz / (many - few)
    lost = shared_many - shared_few - (alone_many - alone_few) / threads
    return Finding(
        "step_cycles", round(two_digits(lost)), "a small layer's time on all threads, less its share of one's"
    )


def _step_timer(model: Chain, target: Target, schedule: Callable[[Request], Schedule], *words: str) -> Callable:
    """Returns a trial that gives the seconds, on one thread, of the steps whose labels have any of the `words`."""
    # Winograd's chooser is asked first about every product, and any schedule that it returns is taken.
    with mock.patch.object(winograd, "choose", lambda request, _: schedule(request)):
        session = model.session(target, 1)

    def seconds() -> float:
        times = [x.seconds for x in session.profile_kernels(model.feed) if set(x.label.split()) & set(words)]
        assert len(times) == len(words), f"the model should have one step for each of {words}"
        return sum(times)

    return lambda: min(seconds() for _ in range(_PROFILES))


def _encoding(target: Target, hertz: float, rounds: int) -> Finding:
    depth, few = 256, 16
    many = max(target.l2_bytes // (16 * depth), 2 * few)  # The rows and their encoded copies fill half of the cache.

    def encoded_apart(request: Request) -> Schedule:
        return replace(gemm.choose(request, [fast_inner_product(depth)]), order="blocks", encoded_rows=few)

    trials = [_step_timer(products(rows, depth), target, encoded_apart, "encode") for rows in (few, many)]
    short, long = interleaved(trials, rounds).min(0) * hertz
    row = (long - short) / (many - few)
    stated = depth * FastInnerProduct.encoding_cycles * 8 / target.lanes
    scale = two_digits((row - target.costs.row_scale_cycles) / stated)
    return Finding("encoding_scale", scale, f"{row:.0f} cycles to encode a row of {depth} for the fast inner product")


def _winograd(target: Target, hertz: float, rounds: int) -> Iterator[Finding]:
    def timer(tiles: int, microkernel: Microkernel, *words: str, expands: bool = False) -> Callable[[], float]:
        def staged(request: Request) -> Schedule:
            tile = choose_tile(target, microkernel, tiles, _CHANNELS, whole_panels=True)
            outline = WinogradSchedule(algorithm="", transforms=(_F43, _F43), tile=tile, expands=expands)
            return winograd.completed(request, outline)

        return _step_timer(convolutions(_F43.m * tiles // 6, _F43.m * 6, _CHANNELS), target, staged, *words)

    few, many, costs = 12, 30, target.costs
    trials = tuple(timer(tiles, Microkernel(), "in", "out") for tiles in (few, many))
    usual = fast_inner_product(_CHANNELS) if costs.spare_adders else Microkernel()
    # The step that multiplies is labelled with the sizes of the planes.
    trials += tuple(timer(many, usual, f"{_PLANES}x{many}", expands=expands) for expands in (False, True))
    short, long, stored, expanded = interleaved(trials, rounds).min(0) * hertz

    # Each plane of a tile has an input and an output, and each of those takes a pass along both axes.
    plane, vectors = (long - short) / (many - few) / _PLANES, 4 * _CHANNELS / target.lanes
    each = two_digits((plane - costs.pixel_cycles - costs.gauge_cycles) / vectors)
    yield Finding("transform_cycles", each, f"{plane:.1f} cycles for each plane of F(4,3) on {_CHANNELS} channels")
    each = two_digits((expanded - stored) / (_PLANES * _CHANNELS**2 / target.lanes))
    yield Finding(
        "expanding_cycles", each, f"expanding makes the planes' products take {expanded / stored:.2f}x as long"
    )
