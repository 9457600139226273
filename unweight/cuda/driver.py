"""The few calls into the CUDA driver that launching needs."""

import ctypes
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unweight.cuda.binaries import Binary, missing_extra
from unweight.cuda.tiles import TILE_COLUMNS
from unweight.errors import UnweightError


class DriverError(UnweightError):
    pass


def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise missing_extra("cuda-bindings") from None
    return driver


def call(name: str, *args: Any) -> Any:
    """The driver function's result, or its results if it has several."""
    status, *results = getattr(_api(), name)(*args)
    if status:
        raise DriverError(f"CUDA: {name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def device_count() -> int:
    try:
        call("cuInit", 0)
    except RuntimeError:  # The bindings could not load the driver's library.
        raise DriverError("CUDA: no NVIDIA driver is installed") from None
    return int(call("cuDeviceGetCount"))


class Device:
    """A GPU and its primary context, which torch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        if not 0 <= ordinal < device_count():
            raise DriverError(f"CUDA: there is no device {ordinal}")
        self.ordinal = ordinal
        self._handle = call("cuDeviceGet", ordinal)
        self.name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        self.driver_version = int(call("cuDriverGetVersion"))
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor

    def _attribute(self, name: str) -> int:
        attribute = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))

    @functools.cached_property
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def call(self, name: str, *args: Any) -> Any:
        """Like `call`, with this device's context current, whichever the thread had."""
        if int(call("cuCtxGetCurrent")) == int(self._context):
            return call(name, *args)
        with self.current():
            return call(name, *args)

    def capture_id(self, stream: int) -> int:
        """The number of the graph that `stream` is being captured into, or zero."""
        status, number, *_ = self.call("cuStreamGetCaptureInfo", stream)
        return int(number) if status else 0


class Allocation:
    """GPU memory of our own, for callers without torch. It is freed with this object."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, size
        self.address = int(device.call("cuMemAlloc", size))
        weakref.finalize(self, _free, device, self.address).atexit = False

    @classmethod
    def upload(cls, device: Device, array: NDArray[Any]) -> "Allocation":
        allocation, source = cls(device, array.nbytes), np.ascontiguousarray(array)
        device.call("cuMemcpyHtoD", allocation.address, source.ctypes.data, source.nbytes)
        device.call("cuCtxSynchronize")  # From pageable memory, the copy may still be under way.
        return allocation

    def download(self) -> NDArray[np.uint16]:
        self.device.call("cuCtxSynchronize")
        array = np.empty(self.size // 2, np.uint16)
        self.device.call("cuMemcpyDtoH", array.ctypes.data, self.address, array.nbytes)
        return array


def _free(device: Device, address: int) -> None:
    with suppress(DriverError):  # After a fault the context is gone, and its memory with it.
        device.call("cuCtxSynchronize")
        device.call("cuMemFree", address)


class Stream:
    """A stream of our own, which does not wait for the default one."""

    def __init__(self, device: Device) -> None:
        flags = _api().CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(device.call("cuStreamCreate", flags.value))
        weakref.finalize(self, _destroy, device, "cuStreamDestroy", self.handle).atexit = False


class Event:
    def __init__(self, device: Device) -> None:
        flags = _api().CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._device, self._handle = device, int(device.call("cuEventCreate", flags.value))
        weakref.finalize(self, _destroy, device, "cuEventDestroy", self._handle).atexit = False

    def record(self, stream: int) -> None:
        self._device.call("cuEventRecord", self._handle, stream)

    def wait(self, stream: int) -> None:
        """Make the later work of `stream` wait. The host does not."""
        self._device.call("cuStreamWaitEvent", stream, self._handle, 0)


def _destroy(device: Device, function: str, handle: int) -> None:
    with suppress(DriverError):  # The driver lets queued work finish first.
        device.call(function, handle)


class Kernel:
    def __init__(self, device: Device, binary: Binary, entry: str) -> None:
        self._device, self._binary = device, binary
        self._module = device.call("cuModuleLoadData", binary.cubin)
        self._function = device.call("cuModuleGetFunction", self._module, entry.encode())
        signature = re.search(rf"\.entry {entry}\((.*?)\)", binary.ptx, re.DOTALL)
        assert signature
        self.parameter_count = signature[1].count(".param ")
        attribute = _api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call("cuFuncSetAttribute", self._function, attribute, binary.shared_bytes)

    def launch(
        self, blocks: int, parameters: Sequence[bytes], stream: int, early: bool = False
    ) -> None:
        """With `early`, it may start before the stream's previous kernel has ended."""
        assert len(parameters) == self.parameter_count
        config = _config(blocks, self._binary.threads, self._binary.shared_bytes, stream, early)
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)
        self._device.call("cuLaunchKernelEx", config, self._function, ctypes.addressof(pointers), 0)


@functools.lru_cache(maxsize=1024)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int, early: bool) -> Any:
    api = _api()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = api.CUstream(stream)
    if early:
        attribute = api.CUlaunchAttribute()
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


@functools.lru_cache(maxsize=1024)
def tensor_map(device: Device, address: int, rows: int, columns: int, box_rows: int) -> bytes:
    """For copying boxes of a BF16 matrix, 64 columns wide, swizzled, and zero beyond its edges."""
    api = _api()
    encoded = device.call(
        "cuTensorMapEncodeTiled",
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        2,
        address,
        [api.cuuint64_t(columns), api.cuuint64_t(rows)],
        [api.cuuint64_t(2 * columns)],
        [api.cuuint32_t(TILE_COLUMNS), api.cuuint32_t(box_rows)],
        [api.cuuint32_t(1), api.cuuint32_t(1)],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), 128)
