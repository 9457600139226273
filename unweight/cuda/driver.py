"""Devices, streams and events of the CUDA driver."""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from unweight import system
from unweight.cuda.build.binaries import missing_extra
from unweight.errors import UnweightError


class DriverError(UnweightError):
    pass


def api() -> Any:
    """The module of NVIDIA's bindings. Their functions return a status, and then any results."""
    system.require_gpu_support()
    try:
        from cuda.bindings import driver
    except ImportError:
        raise missing_extra("cuda-bindings") from None
    return driver


def failure(function: str, status: Any) -> DriverError:
    return DriverError(f"CUDA: {function} failed with {api().CUresult(status).name}")


def call(name: str, *args: Any) -> Any:
    """The driver function's result, or its results if it has several."""
    status, *results = getattr(api(), name)(*args)
    if status:
        raise failure(name, status)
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
        self._api = api()
        self._handle = call("cuDeviceGet", ordinal)
        self.name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        self.driver_version = int(call("cuDriverGetVersion"))
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self.dropped_addresses: list[int] = []  # Of allocations that `synchronize` will free.
        self.launched: set[str] = set()  # The names of the variants, for labelling benchmarks.
        self._freeing = threading.Lock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))

    @property
    def is_held_exclusively(self) -> bool:
        """Whether the GPU admits one process at a time, and this process has taken it."""
        exclusive = api().CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS.value
        if self._attribute("COMPUTE_MODE") != exclusive:
            return False
        _, is_active = call("cuDevicePrimaryCtxGetState", self._handle)
        return bool(is_active)

    @functools.cached_property
    def context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def call(self, name: str, *args: Any) -> Any:
        """Like `call`, with this device's context current, whichever the thread had."""
        if int(call("cuCtxGetCurrent")) == int(self.context):
            return call(name, *args)
        with self.current():
            return call(name, *args)

    @contextmanager
    def outside_captures(self) -> Iterator[None]:
        """Let this thread allocate, and wait for a stream of its own, during anyone's capture."""
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = self.call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", previous)

    def capture_id(self, stream: int) -> int:
        """The number of the graph that `stream` is being captured into, or zero."""
        if not stream:  # The legacy default stream cannot be captured.
            return 0
        error, status, number, *_ = self._api.cuStreamGetCaptureInfo(stream)
        if error:  # Perhaps only because this thread has no context.
            status, number, *_ = self.call("cuStreamGetCaptureInfo", stream)
        return int(number) if status else 0

    def synchronize(self) -> None:
        """Wait for all queued work, and free the allocations that were dropped before it."""
        with self._freeing:  # Finalisers take no lock, but they only append.
            count = len(self.dropped_addresses)
            self.call("cuCtxSynchronize")
            for _ in range(count):
                self.call("cuMemFree", self.dropped_addresses.pop(0))


class Stream:
    """A stream of our own, which does not wait for the default one."""

    def __init__(self, device: Device) -> None:
        flags = api().CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(device.call("cuStreamCreate", flags.value))
        weakref.finalize(self, _destroy, device, "cuStreamDestroy", self.handle).atexit = False


class Event:
    def __init__(self, device: Device) -> None:
        flags = api().CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._device, self._handle = device, int(device.call("cuEventCreate", flags.value))
        weakref.finalize(self, _destroy, device, "cuEventDestroy", self._handle).atexit = False

    def record(self, stream: int) -> None:
        self._device.call("cuEventRecord", self._handle, stream)

    def wait(self, stream: int) -> None:
        """Make the later work of `stream` wait. The host does not."""
        self._device.call("cuStreamWaitEvent", stream, self._handle, 0)


def _destroy(device: Device, function: str, handle: int) -> None:
    with suppress(DriverError):  # It returns at once, and the driver lets queued work finish.
        device.call(function, handle)
