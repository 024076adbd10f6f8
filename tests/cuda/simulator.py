"""A stand-in for the CUDA driver that keeps to its rules, and runs kernels in Triton's interpreter.

Work is done only when it is waited for, a graph's nodes run in the most awkward order that its edges allow, new memory
holds NaN, and the host cannot read a device's addresses.
"""

import ctypes
import itertools
import json
import threading
from collections import Counter

import interpretation
import numpy as np
from cuda.bindings import driver

from sardonyx.cuda.kernels.source import Source
from sardonyx.runtime.program import DeviceKernel

SUCCESS = driver.CUresult.CUDA_SUCCESS
_ON_DEVICE = 1 << 60
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 2,  # so that tiles are large, and the interpreter has few programs to run
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
}
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPushCurrent")
_interpreter = threading.RLock()


def as_image(source, shared_bytes=0):
    """What stands for a cubin."""
    image = json.dumps([source, shared_bytes]).encode() + b"\0"
    return DeviceKernel(np.frombuffer(image, np.uint8), 32 * source.warps, shared_bytes)


class Driver:
    """`calls` counts by name. Types and constants are the real bindings'."""

    def __init__(self, devices=2):
        self.devices, self.attributes, self.capacity = devices, dict(_ATTRIBUTES), 1 << 30
        self.calls, self.transferred, self.pageable = Counter(), 0, 0
        self.blocks, self.objects, self.launched = {}, {}, []
        self._handles, self._clock, self._thread = itertools.count(100), 0, threading.local()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(driver, name)
        method = object.__getattribute__(self, f"_{name}")

        def function(*arguments):
            assert hasattr(driver, name) and (self._contexts() or name.startswith(_WITHOUT_CONTEXT)), name
            self.calls[name] += 1
            result = method(*arguments)
            return (result, None) if isinstance(result, driver.CUresult) else (SUCCESS, result)

        function.__name__ = name
        return function

    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def _new(self, kind, contents):
        self.objects[handle := next(self._handles)] = self._contexts()[-1], contents
        return kind(handle)

    def _find(self, handle):
        context, contents = self.objects[int(handle)]
        assert context == self._contexts()[-1], "it belongs to another device"
        return contents

    def _destroy(self, handle):
        self._find(handle)
        del self.objects[int(handle)]

    _cuModuleUnload = _cuStreamDestroy = _cuEventDestroy = _cuGraphDestroy = _cuGraphExecDestroy = _destroy

    def _cuInit(self, flags):
        return None if self.devices else driver.CUresult.CUDA_ERROR_NO_DEVICE

    def _cuDeviceGetCount(self):
        return self.devices

    def _cuDeviceGet(self, number):
        return driver.CUdevice(number)

    def _cuDeviceGetName(self, length, device):
        return b"Simulated GPU\0".ljust(length)

    def _cuDeviceGetAttribute(self, which, device):
        return self.attributes[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(int(device) + 1)

    def _cuCtxPushCurrent(self, context):
        if context is None:
            return driver.CUresult.CUDA_ERROR_INVALID_CONTEXT
        self._contexts().append(int(context) - 1)

    def _cuCtxPopCurrent(self):
        self._contexts().pop()

    def _cuCtxSynchronize(self):
        pass

    def _allocate(self, size, device):
        assert size > 0
        raw = np.full(size + 256, 0xFF, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        self.blocks[address := block.ctypes.data + _ON_DEVICE * (device is not None)] = block, device
        return address

    def bytes_on(self, device):
        return sum(len(block) for block, place in self.blocks.copy().values() if place == device)

    def _cuMemAlloc(self, size):
        device = self._contexts()[-1]
        if self.bytes_on(device) + size > self.capacity:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        return driver.CUdeviceptr(self._allocate(size, device))

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate(size, None)

    def _cuMemFree(self, address):
        del self.blocks[address]

    _cuMemFreeHost = _cuMemFree

    def _owners(self, start, end):
        """The device of each block that holds all of this range, or None for pinned memory."""
        blocks = self.blocks.copy().items()
        return [device for first, (block, device) in blocks if first <= start and end <= first + len(block)]

    def _cuPointerGetAttribute(self, which, address):
        owners = self._owners(address, address + 1)
        return owners[0] or 0 if owners else driver.CUresult.CUDA_ERROR_INVALID_VALUE

    def _on_host(self, address, size):
        if not self._owners(address, address + size):
            assert address < _ON_DEVICE, "past the end of a block, or in one that was freed"
            self.pageable += size
        return address % _ON_DEVICE

    def _cuMemcpy(self, target, source, size):
        self.transferred += size * (min(target, source) < _ON_DEVICE)
        ctypes.memmove(self._on_host(target, size), self._on_host(source, size), size)

    def _cuMemsetD8(self, target, byte, size):
        ctypes.memset(self._on_host(target, size), byte, size)

    def _cuMemcpyAsync(self, target, source, size, stream):
        self._find(stream).append(lambda: self._cuMemcpy(target, source, size))

    def _cuMemsetD8Async(self, target, byte, size, stream):
        self._find(stream).append(lambda: self._cuMemsetD8(target, byte, size))

    def _cuStreamCreate(self, flags):
        return self._new(driver.CUstream, [])

    def _cuStreamSynchronize(self, stream):
        pending = self._find(stream) if int(stream) else []
        work, pending[:] = pending.copy(), []
        with _interpreter, interpretation.interpreting(self._check_access):
            for action in work:
                action()

    def _check_access(self, start, end):
        assert self._owners(start + _ON_DEVICE, end + _ON_DEVICE) == self._contexts()[-1:], "an illegal address"

    def _cuModuleLoadData(self, image):
        (text, signature, *rest), shared_bytes = json.loads(ctypes.string_at(image))
        source = Source(text, tuple(map(tuple, signature)), *rest)
        return self._new(driver.CUmodule, {"source": source, "shared": shared_bytes, "allowed": 48 << 10})

    def _cuModuleGetFunction(self, module, name):
        assert f"def {name.decode()}(" in self._find(module)["source"].text
        return driver.CUfunction(int(module))

    def _cuFuncSetAttribute(self, function, which, value):
        assert which.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        assert value <= self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        self._find(function)["allowed"] = value

    def _launch(self, function, shape, parameters):
        """The arguments are read now, and the kernel is run when the result is called."""
        module, (programs, *block, shared_bytes) = self._find(function), shape
        source = module["source"]
        assert 0 < programs < 1 << 31 and block == [1, 1, 32 * source.warps, 1, 1]
        assert module["shared"] <= shared_bytes <= module["allowed"]
        pointers = (ctypes.POINTER(ctypes.c_int64) * (len(source.signature) + 2)).from_address(parameters)
        *words, global_scratch, profile_scratch = (pointer[0] for pointer in pointers)
        assert global_scratch == profile_scratch == 0
        for number, (_, kind) in enumerate(source.signature):
            if kind[0] == "*":
                assert words[number] >= _ON_DEVICE and words[number] % 16 == 0
                words[number] -= _ON_DEVICE

        def run():
            self._find(function)
            self._clock += programs
            self.launched.append(source)
            interpretation.run(source, programs, words)

        return run

    def _cuLaunchKernel(self, function, *rest):
        *shape, stream, parameters, extra = rest
        assert len(shape) == 7 and extra == 0
        self._find(stream).append(self._launch(function, shape, parameters))

    def _cuGraphCreate(self, flags):
        return self._new(driver.CUgraph, [])

    def _cuGraphAddKernelNode(self, graph, before, count, node):
        nodes, earlier = self._find(graph), {int(x) - 1 for x in before}
        assert len(earlier) == count
        shape = [getattr(node, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        nodes.append((self._launch(int(node.func), [*shape, node.sharedMemBytes], int(node.kernelParams)), earlier))
        return driver.CUgraphNode(len(nodes))

    def _cuGraphInstantiate(self, graph, flags):
        nodes, done = self._find(graph), []
        while len(done) < len(nodes):
            done.append(max(n for n, (_, earlier) in enumerate(nodes) if n not in done and earlier <= set(done)))
        return self._new(driver.CUgraphExec, [nodes[n][0] for n in done])

    def _cuGraphLaunch(self, graph, stream):
        self._find(stream).extend(self._find(graph))

    def _cuEventCreate(self, flags):
        return self._new(driver.CUevent, [])

    def _cuEventRecord(self, event, stream):
        self._find(stream).append(lambda: self._find(event).append(self._clock))

    def _cuEventElapsedTime(self, start, end):
        """Each program takes a millisecond."""
        return float(self._find(end)[-1] - self._find(start)[-1])
