"""A card, through the CUDA driver: memory, copies, launches and graphs. No other module calls the driver.

Everything but opening a device needs its context, which `with device:` makes current.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from ...errors import EPFail, RuntimeException
from ...runtime.program import DeviceKernel

LEGACY_STREAM = 0  # Other libraries use this by default. Ours are ordered with it.
_OLDEST = 80  # This is the first compute capability with TF32.
_ORDINARY_SHARED_BYTES = 48 << 10  # A kernel must ask for any more.
_HIDDEN_ARGUMENTS = 0, 0  # Triton appends two pointers to scratch memory, of which our kernels use none.


class OutOfMemory(RuntimeException):
    """The device is still usable."""


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        error = OutOfMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else EPFail
        raise error(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class Function:
    """A kernel that is loaded on a device, for as long as this object lives."""

    def __init__(self, device: Device, kernel: DeviceKernel) -> None:
        module = _call(driver.cuModuleLoadData, kernel.image.ctypes.data)
        device.release_with(self, driver.cuModuleUnload, module)
        self.handle = _call(driver.cuModuleGetFunction, module, b"kernel")
        self.threads, self.shared_bytes = kernel.threads, kernel.shared_bytes
        if kernel.shared_bytes > _ORDINARY_SHARED_BYTES:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, self.handle, limit, kernel.shared_bytes)


class Call(NamedTuple):
    """Each argument is an address or an int64. `after` numbers the calls that it must wait for in a graph."""

    function: Function
    programs: int
    arguments: Sequence[int]
    after: Sequence[int] = ()

    def parameters(self) -> np.ndarray:
        """Returns the address of each argument, as the driver takes them, followed by the arguments."""
        values = (*self.arguments, *_HIDDEN_ARGUMENTS)
        words = np.array(values + values, np.int64)
        words[: len(values)] = words.ctypes.data + 8 * np.arange(len(values), 2 * len(values))
        return words


class Graph:
    """Calls to replay. It is built node by node: a capture would forbid other threads to synchronise meanwhile."""

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        self._calls = calls  # They keep their kernels loaded.
        graph = _call(driver.cuGraphCreate, 0)
        try:
            ends: list[dict[int, Any]] = []  # A call with no programs has no node, and passes on those before it.
            for number, call in enumerate(calls):
                before = {key: node for earlier in call.after for key, node in ends[earlier].items()}
                ends.append({number: _add_node(graph, call, list(before.values()))} if call.programs else before)
            self.handle = _call(driver.cuGraphInstantiate, graph, 0)
        finally:
            driver.cuGraphDestroy(graph)
        device.release_with(self, driver.cuGraphExecDestroy, self.handle)


def _add_node(graph: Any, call: Call, before: list[Any]) -> Any:
    node, parameters = driver.CUDA_KERNEL_NODE_PARAMS(), call.parameters()
    node.func, node.sharedMemBytes = call.function.handle, call.function.shared_bytes
    node.gridDimX, node.gridDimY, node.gridDimZ = call.programs, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = call.function.threads, 1, 1
    node.kernelParams = parameters.ctypes.data
    return _call(driver.cuGraphAddKernelNode, graph, before, len(before), node)


class Stream:
    """Work that runs in order. Nothing is done until `wait` has returned."""

    def __init__(self, device: Device) -> None:
        self._handle = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_DEFAULT.value)
        device.release_with(self, driver.cuStreamDestroy, self._handle)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            _call(driver.cuMemcpyAsync, target, source, size, self._handle)

    def clear(self, target: int, size: int) -> None:
        _call(driver.cuMemsetD8Async, target, 0, size, self._handle)

    def launch(self, call: Call) -> None:
        function, parameters = call.function, call.parameters()
        if call.programs:
            shape = call.programs, 1, 1, function.threads, 1, 1, function.shared_bytes
            _call(driver.cuLaunchKernel, function.handle, *shape, self._handle, parameters.ctypes.data, 0)

    def replay(self, graph: Graph) -> None:
        _call(driver.cuGraphLaunch, graph.handle, self._handle)

    def wait(self) -> None:
        _call(driver.cuStreamSynchronize, self._handle)

    def timed(self, works: Sequence[Call | Graph]) -> list[float]:
        """Run them, and give the seconds that each took by the device's clock."""
        events = []
        try:
            for work in (None, *works):
                events.append(_call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DEFAULT.value))
                if work is not None:
                    self.replay(work) if isinstance(work, Graph) else self.launch(work)
                _call(driver.cuEventRecord, events[-1], self._handle)
            self.wait()
            return [_call(driver.cuEventElapsedTime, *pair) / 1e3 for pair in itertools.pairwise(events)]
        finally:
            for event in events:
                driver.cuEventDestroy(event)


class Device:
    """It uses the card's primary context, as other libraries do, so that their addresses are valid in it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._handle = handle = _call(driver.cuDeviceGet, number)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call(driver.cuDeviceGetAttribute, which, handle))

        self.name: str = _call(driver.cuDeviceGetName, 256, handle).split(b"\0")[0].decode()
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        if self.capability < _OLDEST:
            raise EPFail(f"the {self.name} has compute capability {self.capability / 10}, and {_OLDEST / 10} is needed")

    @functools.cached_property
    def _context(self) -> Any:
        """It takes hundreds of megabytes, so merely listing providers does not make one."""
        return _call(driver.cuDevicePrimaryCtxRetain, self._handle)

    def __enter__(self) -> None:
        _call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        weakref.finalize(owner, self._release, release, handle).atexit = False

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        """A context that has failed, or that a fork has left behind, has nothing to give back."""
        if driver.cuCtxPushCurrent(self._context)[0] == driver.CUresult.CUDA_SUCCESS:
            release(handle)
            driver.cuCtxPopCurrent()

    def allocate(self, size: int, pinned: bool) -> int:
        """Allocate on the device or, if `pinned`, in the host's memory."""
        try:
            return int(_call(driver.cuMemHostAlloc, size, 0) if pinned else _call(driver.cuMemAlloc, size))
        except OutOfMemory:
            place = f"{'of pinned memory for' if pinned else 'on'} CUDA device {self.number}"
            raise OutOfMemory(f"cannot allocate {size} bytes {place}: out of memory") from None

    def free(self, address: int, pinned: bool) -> None:
        self._release(driver.cuMemFreeHost if pinned else driver.cuMemFree, address)

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy between any two places, and wait until that is done."""
        if size:
            _call(driver.cuMemcpy, target, source, size)
            _call(driver.cuStreamSynchronize, LEGACY_STREAM)

    def clear(self, target: int, size: int) -> None:
        if size:
            _call(driver.cuMemsetD8, target, 0, size)
            _call(driver.cuStreamSynchronize, LEGACY_STREAM)

    def holds(self, address: int) -> bool:
        which = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, number = driver.cuPointerGetAttribute(which, address)
        return bool(status == driver.CUresult.CUDA_SUCCESS and number == self.number)

    def synchronize(self) -> None:
        """Wait for every stream, other libraries' too."""
        _call(driver.cuCtxSynchronize)


def device_count() -> int:
    try:
        _call(driver.cuInit, 0)
    except RuntimeError as error:  # The bindings could not load the library.
        raise EPFail("NVIDIA's driver (libcuda.so.1) is not installed") from error
    except EPFail as error:
        raise EPFail(f"NVIDIA's driver has no usable GPU: {error.reason}") from error
    return int(_call(driver.cuDeviceGetCount))
