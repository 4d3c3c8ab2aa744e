"""The driver API through ctypes."""

import ctypes
import re
import threading

import pytest

PAGE = 2 * 2**20


class Driver:
    """`cu.MemFree_v2(p)` returns the status. The lower-case helpers insist on success and return the result."""

    device = 8  # and the next

    def __init__(self, sim):
        self.reservations, self.handles = [], []
        self.sim = sim
        self.library = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name):
        function = self.library[f"cu{name}"]
        return lambda *arguments: function(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))

    def ok(self, name, *arguments):
        assert getattr(self, name)(*arguments) == 0, self.sim.violations()

    def get(self, name, *arguments):
        """For a call whose first parameter is its result."""
        result = ctypes.c_uint64()
        self.ok(name, ctypes.byref(result), *arguments)
        return result.value

    def ask(self, name, subject):
        """For a call whose second parameter is its result."""
        result = ctypes.c_uint64()
        self.ok(name, subject, ctypes.byref(result))
        return result.value

    def caught(self, words):
        """Whether exactly one violation was recorded, and matches."""
        found = self.sim.violations()
        assert len(found) == 1 and re.search(words, found[0]), found
        return True

    @property
    def out(self):
        return ctypes.byref(ctypes.c_uint64())

    def properties(self, device=device, rdma=False):
        return (ctypes.c_uint32 * 8)(1, 0, 1, device, 0, 0, rdma << 8)

    def access(self, device=device, flags=3):
        return (ctypes.c_uint32 * 3)(1, device, flags)

    def reserve(self, size):
        self.reservations.append((self.get("MemAddressReserve", size, 0, 0, 0), size))
        return self.reservations[-1][0]

    def create(self, size=PAGE, **properties):
        self.handles.append(self.get("MemCreate", size, self.properties(**properties), 0))
        return self.handles[-1]

    def release(self, handle):
        self.handles.remove(handle)
        self.ok("MemRelease", handle)

    def held(self):
        return self.sim.held_bytes(self.device)

    def map(self, address, handle, size=PAGE):
        self.ok("MemMap", address, size, 0, handle, 0)
        self.ok("MemSetAccess", address, size, self.access(), 1)

    def alloc(self, size=16):
        return self.get("MemAlloc_v2", size)

    def stream(self, blocking=False):
        return self.get("StreamCreate", int(not blocking))

    def record(self, stream):
        event = self.get("EventCreate", 2)
        self.ok("EventRecord", event, stream)
        return event

    def fill(self, address, value, stream=0, size=1):
        self.ok("MemsetD8Async", address, value, size, stream)

    def read(self, address, size=1):
        """The bytes as they are now: the copy goes on a stream of its own, and so runs no other work."""
        buffer, stream = ctypes.create_string_buffer(size), self.stream()
        self.ok("MemcpyDtoHAsync_v2", buffer, address, size, stream)
        self.ok("StreamDestroy_v2", stream)
        return list(buffer.raw)

    def in_thread(self, function, context=True):
        results, current = [], self.get("CtxGetCurrent") if context else 0
        thread = threading.Thread(target=lambda: results.append((self.ok("CtxSetCurrent", current), function())))
        thread.start()
        thread.join()
        return results[0][1]

    def clean_up(self):
        """Tests map only within the first 8 pages of a reservation, or unmap for themselves."""
        start, size = ctypes.c_uint64(), ctypes.c_uint64()
        for base, length in self.reservations:
            for address in range(base, base + min(length, 8 * PAGE), PAGE):
                if not self.MemGetAddressRange_v2(ctypes.byref(start), ctypes.byref(size), address):
                    self.ok("MemUnmap", start, size)
            self.ok("MemAddressFree", base, length)
        for handle in self.handles:
            self.ok("MemRelease", handle)
        self.get("CtxPopCurrent_v2")
        for device in (self.device, self.device + 1):
            self.ok("DevicePrimaryCtxReset_v2", device)
            assert self.sim.held_bytes(device) == 0


@pytest.fixture
def cu(sim):
    """The driver, on a device that no other test uses, so that its context can be reset afterwards."""
    sim.configure(devices=Driver.device + 2)
    driver = Driver(sim)
    driver.ok("Init", 0)
    driver.ok("CtxPushCurrent_v2", driver.get("DevicePrimaryCtxRetain", driver.device))
    yield driver
    sim.drain()
    driver.clean_up()
