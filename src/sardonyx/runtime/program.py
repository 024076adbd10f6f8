"""A compiled program: plain data and object code.

A run keeps values in numbered slots and sizes in a list. Steps read and fill them in order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Ref(NamedTuple):
    """A number that is known only in a run: a position in its sizes, or in what a segment derives from them."""

    position: int


type Number = int | Ref


def resolve(number: Number, derived: Sequence[int]) -> int:
    return derived[number.position] if isinstance(number, Ref) else number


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
class LinkedSegment:
    """Kernels that run with no return to the interpreter. Each backend adds what it needs to launch them.

    `code` holds the host's object code by function. The one named `shape_function` takes the run's sizes and writes
    `derived` numbers, or returns 0 if a guard fails.
    """

    code: Mapping[str, bytes]
    shape_function: str | None
    derived: int
    steps: tuple[KernelInfo, ...]
    inputs: tuple[int, ...]
    outputs: tuple[Output, ...]
    constants: tuple[np.ndarray, ...]
    failures: tuple[str, ...]


@dataclass(frozen=True)
class Segment(LinkedSegment):
    """It runs on the CPU, in one native call. `abi` describes `table` and `patches`."""

    executor: tuple[bytes, bytes]  # The second object is the shim through which Python calls the first.
    kernels: tuple[str, ...]
    table: np.ndarray
    patches: np.ndarray


class DeviceKernel(NamedTuple):
    """A cubin, as bytes, and the block that it was compiled for."""

    image: np.ndarray
    threads: int
    shared_bytes: int


class Address(NamedTuple):
    """A device address within one of the segment's constants or, if that is None, within the run's workspace."""

    constant: int | None
    offset: Number = 0


class DeviceCall(NamedTuple):
    """One launch of `programs` blocks. It may start as soon as the calls numbered `after` have ended."""

    kernel: int
    programs: Number
    arguments: tuple[Address | Number, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class DeviceSegment(LinkedSegment):
    """It runs on a GPU. The workspace holds a word for failures, and at `places` the inputs and then the outputs."""

    kernels: tuple[DeviceKernel, ...]
    calls: tuple[DeviceCall, ...]
    places: tuple[Number, ...]
    workspace_bytes: Number


type Step = Match | Expect | Put | Drop | HostCall | LinkedSegment


@dataclass(frozen=True)
class Program:
    """The inputs arrive in the first slots, and `outputs` names the slots that are returned."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Variants:
    """Stands for a host call's subprogram in a stored program, and holds the variants compiled so far."""

    programs: tuple[Program, ...]
