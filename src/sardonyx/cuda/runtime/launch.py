"""Run a segment on a card: size it for the run, copy the inputs in, replay its graph, and copy the outputs out."""

from __future__ import annotations

import ctypes
import functools
import math
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...errors import InvalidArgument
from ...runtime.outputs import OutputMemory
from ...runtime.program import Address, DeviceSegment, Number, resolve
from ...runtime.segment import REMEMBERED_SHAPES, Slots, Timing
from ...runtime.system.library import Library
from ...runtime.system.locks import Lock
from .. import triton_version
from .arrays import DeviceArray, viewed
from .device import Call, Function, Graph, OutOfMemory, Stream
from .memory import Block, Memory

_CHUNK = 4 << 20  # One chunk of this many bytes is on its way while the next is being pinned.
_FAILURE = np.dtype(np.int32)


class Provider:
    """One session's use of a card. With `tuning`, the compiler times several tiles for each product."""

    def __init__(self, memory: Memory, tuning: bool) -> None:
        self.memory, self.tuning = memory, tuning
        device = self.device = memory.device
        self.identity = device.name, device.capability, device.multiprocessors, triton_version()
        self._lock = Lock()
        self._constants: weakref.WeakValueDictionary[Hashable, _Constant] = weakref.WeakValueDictionary()
        self._loaded: weakref.WeakSet[_Code] = weakref.WeakSet()

    def load(self, segment: DeviceSegment) -> _Code:
        with self._lock, self.device:
            code = _Code(self, segment, [self._constant(array) for array in segment.constants])
            self._loaded.add(code)
        return code

    def _constant(self, array: np.ndarray) -> _Constant:
        """Programs that share an array on the host share it on the device."""
        key = array.ctypes.data, array.nbytes
        return self._constants.get(key) or self._constants.setdefault(key, _Constant(self.memory, array))

    def release(self) -> None:
        """Free the working memory that no run is using."""
        with self._lock:
            for code in self._loaded:
                code.idle.clear()
                code.outputs.idle.clear()
        self.memory.blocks.release()
        self.memory.pinned.release()


class _Constant:
    def __init__(self, memory: Memory, array: np.ndarray) -> None:
        self._array = array  # Its address is the key, so it must stay alive.
        self.copy = memory.copy_of(array, lasting=True)


class _Code:
    """A segment loaded on the card, and the workspaces that no run is using."""

    def __init__(self, provider: Provider, segment: DeviceSegment, constants: Sequence[_Constant]) -> None:
        self.provider, self.segment, self.constants = provider, segment, constants
        self.functions = [Function(provider.device, kernel) for kernel in segment.kernels]
        self.idle: list[_Workspace] = []
        self.outputs = OutputMemory(len(segment.outputs))
        self._shape_function = None
        if name := segment.shape_function:
            self._library = Library(segment.code.values(), [name])
            self._shape_function = self._library.function(name, ctypes.c_void_p, ctypes.c_void_p)

    def sized(self, *sizes: int) -> DeviceLaunch | None:
        given, derived = np.array(sizes, np.int64), np.empty(self.segment.derived, np.int64)
        if self._shape_function and not self._shape_function(given.ctypes.data, derived.ctypes.data):
            return None
        return DeviceLaunch(self, tuple(derived.tolist()), sizes)


class _Workspace:
    """What one run owns. Its graphs hold addresses in its block. A shape seen only once has no graph yet."""

    def __init__(self, provider: Provider, size: int) -> None:
        try:
            self.block = provider.memory.blocks.take(size)
        except OutOfMemory:
            provider.release()
            self.block = provider.memory.blocks.take(size)
        self.stream = Stream(provider.device)
        self.graphs: dict[Hashable, Graph | None] = {}


class DeviceLaunch:
    """A segment made ready for one set of sizes. Any number of threads may run it at once.

    Kernels touch only the workspace and the constants, so a graph serves wherever the caller's arrays lie.
    """

    def __init__(self, code: _Code, derived: tuple[int, ...], key: Hashable) -> None:
        self._code, self._derived, self._key, self._memory = code, derived, key, code.provider.memory
        segment, self._number = code.segment, functools.partial(resolve, derived=derived)
        places = list(map(self._number, segment.places))
        self._inputs = list(zip(segment.inputs, places, strict=False))
        self._outputs = [
            (tuple(map(self._number, output.shape)), output.dtype, place)
            for output, place in zip(segment.outputs, places[len(segment.inputs) :], strict=True)
        ]
        self._bytes = self._number(segment.workspace_bytes)

    def run(self, slots: Slots, profile: list[Timing] | None = None, into: Sequence[Any] | None = None) -> list[Any]:
        """Inputs may be on the card. An output stays there if `into` offers a `DeviceArray` or `Memory`."""
        code, held, outputs = self._code, list[Block](), list[Any]()
        offers = into or [None] * len(self._outputs)
        with self._memory.device:
            workspace = self._workspace()
            stream, base = workspace.stream, workspace.block.address
            try:
                for slot, place in self._inputs:
                    self._send(slots[slot], base + place, stream, held)
                if code.segment.failures:
                    stream.clear(base, _FAILURE.itemsize)
                self._start(workspace, profile)
                for (shape, dtype, place), offered in zip(self._outputs, offers, strict=True):
                    outputs.append(self._fetch(shape, dtype, base + place, stream, offered))
                failure = self._fetch((), _FAILURE, base, stream, None) if code.segment.failures else 0
            finally:
                stream.wait()  # No block may be dropped while the card uses it.
                code.idle.append(workspace)
        if failure:
            raise InvalidArgument(code.segment.failures[-int(failure)])
        return list(map(self._delivered, outputs, offers))

    def _workspace(self) -> _Workspace:
        try:
            workspace = self._code.idle.pop()
            if workspace.block.size >= self._bytes:
                return workspace
            del workspace  # Freeing it first makes room.
        except IndexError:
            pass
        return _Workspace(self._code.provider, self._bytes)

    def _send(self, array: np.ndarray | DeviceArray, target: int, stream: Stream, held: list[Block]) -> None:
        if isinstance(array, DeviceArray):
            stream.copy(target, array.address, array.nbytes)
            return
        held.append(block := self._memory.pinned.take(array.nbytes))
        source = array.ctypes.data
        for start in range(0, array.nbytes, _CHUNK):
            size = min(array.nbytes - start, _CHUNK)
            ctypes.memmove(block.address + start, source + start, size)
            stream.copy(target + start, block.address + start, size)

    def _fetch(self, shape: tuple[int, ...], dtype: np.dtype, source: int, stream: Stream, offered: Any) -> Any:
        if offered is self._memory or isinstance(offered, DeviceArray):
            if not isinstance(offered, DeviceArray) or (offered.shape, offered.dtype) != (shape, dtype):
                offered = self._memory.empty(shape, dtype)
            stream.copy(offered.address, source, offered.nbytes)
            return offered
        size = math.prod(shape) * dtype.itemsize
        block = self._memory.pinned.take(size)
        stream.copy(block.address, source, size)
        return viewed(block.address, shape, dtype, block)

    def _delivered(self, output: np.ndarray | DeviceArray, offered: Any) -> Any:
        """Pinned memory is not handed out: it cannot be swapped, and a forked child may not have it."""
        if isinstance(output, DeviceArray):
            return output
        if not isinstance(offered, np.ndarray) or (offered.shape, offered.dtype) != (output.shape, output.dtype):
            offered = self._code.outputs.allocator(output.nbytes)(output.shape, output.dtype)
        offered[...] = output
        return offered

    def _calls(self, base: int) -> list[Call]:
        code = self._code

        def word(argument: Address | Number) -> int:
            if not isinstance(argument, Address):
                return self._number(argument)
            start = base if argument.constant is None else code.constants[argument.constant].copy.address
            return start + self._number(argument.offset)

        return [
            Call(code.functions[call.kernel], self._number(call.programs), list(map(word, call.arguments)), call.after)
            for call in code.segment.calls
        ]

    def _start(self, workspace: _Workspace, profile: list[Timing] | None) -> None:
        """Building a graph costs more than launching its kernels, so only a shape that comes again gets one."""
        graphs, stream, base = workspace.graphs, workspace.stream, workspace.block.address
        if profile is not None:
            self._profile(stream, self._calls(base), profile)
        elif self._key in graphs:
            graphs[self._key] = graph = graphs.pop(self._key) or Graph(self._memory.device, self._calls(base))
            stream.replay(graph)
        else:
            graphs[self._key] = None
            if len(graphs) > REMEMBERED_SHAPES:
                del graphs[next(iter(graphs))]  # This one has been unused for longest.
            for call in self._calls(base):
                stream.launch(call)

    def _profile(self, stream: Stream, calls: Sequence[Call], profile: list[Timing]) -> None:
        start = time.monotonic()
        for info, call, seconds in zip(self._code.segment.steps, calls, stream.timed(calls), strict=True):
            profile.append(Timing.of(info, self._derived, call.programs, start, seconds, on_device=True))
            start += seconds
