"""Device memory: host arrays under their own addresses, and who may see each byte."""

import bisect
import ctypes

import numpy as np

from ptx import Fault

# A byte's state. A positive one is the serial of the warp that wrote it in the running kernel.
VISIBLE, UNWRITTEN, PUBLISHED = 0, -1, -2


class Region:
    def __init__(self, address, size, owner, is_written):
        self.address, self.owner = address, owner  # Holding the owner keeps the address unique.
        self.data = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
        self.state = np.full(size, VISIBLE if is_written else UNWRITTEN, np.int32)
        self.is_fresh = True  # The previous kernel, ours or torch's, may have written it.
        self.is_dirty = False
        self.bytes_copied = 0
        self.bytes_read = 0  # By loads and copies. Lanes of one that share an address count once.


class GlobalMemory:
    def __init__(self):
        self.regions = []

    def add(self, address, size, owner, is_written):
        if size and not any(region.address == address for region in self.regions):
            region = Region(address, size, owner, is_written)
            bisect.insort(self.regions, region, key=lambda region: region.address)

    def find(self, addresses, size):
        """The region, and the index in it of each byte at each address."""
        lowest = int(addresses.min())
        at = bisect.bisect(self.regions, lowest, key=lambda region: region.address)
        region = self.regions[at - 1] if at else None
        if not region or int(addresses.max()) + size > region.address + region.data.size:
            raise Fault(f"out of bounds: {size} bytes of global memory at {lowest:#x}")
        return region, (addresses.astype(np.int64) - region.address)[:, None] + np.arange(size)

    def read(self, warp, addresses, size, skips_l1=False):
        region, index = self.find(addresses, size)
        if region.is_fresh and not warp.has_waited:
            raise Fault("a read does not wait for the previous kernel")
        region.bytes_read += size * len(set(addresses.tolist()))
        state = region.state[index]
        if state.any():
            if (state == UNWRITTEN).any():
                raise Fault("uninitialised read of global memory")
            is_visible = (state == VISIBLE) | (state == warp.serial)
            if not (is_visible | (state == PUBLISHED) & (warp.has_acquired and skips_l1)).all():
                raise Fault("race: another warp's global write is not yet visible")
        return region.data[index]

    def write(self, warp, addresses, data):
        region, index = self._find_for_writing(warp, addresses, data.shape[1])
        state = region.state[index]
        if ((state > 0) & (state != warp.serial) & (region.data[index] != data)).any():
            raise Fault("race: two warps write different values to global memory")
        region.data[index], region.state[index] = data, warp.serial
        warp.lane_writes.append((region, index))

    def join_lanes(self, warp):
        """A warp barrier, which orders each lane's accesses before every other lane's."""
        warp.warp_writes += warp.lane_writes
        warp.lane_writes, warp.has_acquired = [], warp.one_lane_has_acquired

    def update(self, warp, address, change, releases, acquires):
        """One lane's atomic on one word. A release publishes the writes that the lane knows of."""
        region, index = self._find_for_writing(warp, address, 4)
        if region.state[index].any():
            raise Fault("an atomic on an uninitialised or racing word")
        old = int(region.data[index].view(np.uint32)[0, 0])
        region.data[index] = np.array([change(old)], np.uint32).view(np.uint8)
        if releases:
            for written, where in warp.warp_writes:
                written.state[where] = PUBLISHED
            warp.warp_writes = []
        warp.one_lane_has_acquired, warp.has_acquired = acquires, False
        return old

    def _find_for_writing(self, warp, addresses, size):
        if not warp.has_waited:
            raise Fault("a write does not wait for the previous kernel")
        region, index = self.find(addresses, size)
        region.is_dirty = True
        return region, index

    def end_kernel(self, started_early):
        for region in self.regions:
            if region.is_dirty:
                region.state[region.state != UNWRITTEN] = VISIBLE
            # Kernels that start early can overlap in a chain, so only a full wait ends a write.
            region.is_fresh = region.is_dirty or (region.is_fresh and started_early)
            region.is_dirty = False
