"""A compiled program: plain data and object code.

A run keeps values in numbered slots and sizes in a list. Steps read and fill them in order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Ref(NamedTuple):
    """A number that is known only in a run: a position in its sizes, or in what a segment derives from them."""

    position: int


type Number = int | Ref


@dataclass(frozen=True)
class Match:
    """Check the array in a slot against what was compiled for. A `Ref` just past the known sizes names a new one.

    `numbers` stands for the array's shape or, with `contents`, for its elements.
    """

    slot: int
    dtype: np.dtype
    numbers: tuple[Number, ...]
    contents: bool = False


@dataclass(frozen=True)
class Expect:
    """Check that a slot holds the very array that was compiled in, or with None that it holds no tensor."""

    slot: int
    array: np.ndarray | None


@dataclass(frozen=True)
class Put:
    slot: int
    value: Any


@dataclass(frozen=True)
class Drop:
    slots: tuple[int, ...]


@dataclass(frozen=True)
class HostCall:
    """Call the Python function named `module:function`. A slot of None is an omitted input or output."""

    function: str
    attributes: Mapping[str, Any]
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    origin: str


class Output(NamedTuple):
    slot: int
    dtype: np.dtype
    shape: tuple[Number, ...]


class KernelInfo(NamedTuple):
    """What a profile says of one step. `flops` counts a convolution as direct, whatever computes it."""

    label: str
    origins: tuple[str, ...]
    flops: Number
    bytes: Number
    schedule: str = ""
    cycles: float = 0


@dataclass(frozen=True)
class Segment:
    """Kernels that run in one native call.

    `shape_function` takes the run's sizes and writes `derived` numbers, or returns 0 if a guard fails. In `table`,
    a step's kernel is a position in `kernels`, and the words at `patches[0]` take the derived numbers at `patches[1]`.
    """

    code: Mapping[str, bytes]
    executor: bytes
    kernels: tuple[str, ...]
    shape_function: str | None
    derived: int
    table: np.ndarray
    patches: np.ndarray
    steps: tuple[KernelInfo, ...]
    inputs: tuple[int, ...]
    outputs: tuple[Output, ...]
    constants: tuple[np.ndarray, ...]
    arena_bytes: Number
    scratch_bytes: Number
    failures: tuple[str, ...]


class DeviceKernel(NamedTuple):
    """A cubin, as bytes, and the block that it was compiled for."""

    image: np.ndarray
    threads: int
    shared_bytes: int


class Address(NamedTuple):
    """On the device: one of a segment's constants, or with None a place in the run's workspace."""

    constant: int | None
    offset: Number = 0


class DeviceCall(NamedTuple):
    """One launch of `programs` blocks. It may start as soon as the calls numbered `after` have ended."""

    kernel: int
    programs: Number
    arguments: tuple[Address | Number, ...]
    after: tuple[int, ...]
    info: KernelInfo


@dataclass(frozen=True)
class DeviceSegment:
    """Kernels that run on a GPU. `shape_function` is as in `Segment`, with its name and object code.

    The workspace starts with a word for failures. `places` has the offsets in it of the inputs, then of the outputs.
    """

    shape_function: tuple[str, bytes] | None
    derived: int
    kernels: tuple[DeviceKernel, ...]
    calls: tuple[DeviceCall, ...]
    inputs: tuple[int, ...]
    outputs: tuple[Output, ...]
    places: tuple[Number, ...]
    constants: tuple[np.ndarray, ...]
    workspace_bytes: Number
    failures: tuple[str, ...]


type Step = Match | Expect | Put | Drop | HostCall | Segment | DeviceSegment


@dataclass(frozen=True)
class Program:
    """Its inputs are the first slots."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Variants:
    """In a stored program, a host call's subprogram: what had been compiled of it."""

    programs: tuple[Program, ...]
