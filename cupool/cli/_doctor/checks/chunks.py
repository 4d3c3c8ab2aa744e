"""Virtual memory, asked for in the way that the core asks for it."""

import contextlib
from ctypes import byref
from typing import Any

from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.data import PAGE
from cupool.cli._doctor.checks.errors import UnavailableError

DEVICE = driver.Location(driver.LOCATION_DEVICE, 0)
_TRIES = 3
_FIRST_DRIVER_WITH_HOST_CHUNKS = 12020


def require_vmm() -> None:
    if not driver.attribute(driver.ATTRIBUTE_VMM):
        raise UnavailableError("this GPU has no virtual memory management")


def host_location() -> driver.Location:
    if driver.version() < _FIRST_DRIVER_WITH_HOST_CHUNKS:
        raise UnavailableError("host memory can stand in for GPU memory only from CUDA 12.2")
    node = driver.attribute(driver.ATTRIBUTE_HOST_NUMA_ID)
    return driver.Location(driver.LOCATION_HOST_NUMA, max(node, 0))


class Chunks:
    """Keeps track of reservations, handles and mappings, and undoes those that are left."""

    def __init__(self) -> None:
        require_vmm()
        self.retries = 0
        self._has_used_host = False
        self._reservations: dict[int, int] = {}
        self._handles: dict[int, tuple[int, bool]] = {}  # each with its size, and whether it is on the host
        self._mappings: dict[int, int] = {}
        self.rdma = bool(driver.attribute(driver.ATTRIBUTE_VMM_RDMA))
        self.rdma = self.rdma and self._can_map()  # WSL offers the flag, and then refuses access to the memory

    def _can_map(self) -> bool:
        try:
            self.span(False)
        except driver.CallError:
            return False
        finally:
            self.close()
        return True

    def properties(self, on_host: bool) -> driver.Properties:
        location = host_location() if on_host else DEVICE
        return driver.Properties(type=driver.ALLOCATION_PINNED, location=location, rdma=self.rdma and not on_host)

    def access(self, on_host: bool) -> Any:
        """Libraries that are told "host" by a pointer query read with the CPU, so it gets access too."""
        return driver.read_write(DEVICE, host_location()) if on_host else driver.read_write(DEVICE)

    def reserve(self, size: int) -> int:
        address = driver.ask("cuMemAddressReserve", size, PAGE, 0, 0)
        self._reservations[address] = size
        return address

    def unreserve(self, address: int) -> None:
        driver.call("cuMemAddressFree", address, self._reservations.pop(address))

    def create(self, size: int = PAGE, on_host: bool = False) -> int:
        try:
            handle = driver.ask("cuMemCreate", size, byref(self.properties(on_host)), 0)
        except driver.CallError as error:
            if on_host and not self._has_used_host:  # cupool makes the same attempt, and refuses to overflow or offload
                raise UnavailableError(f"the driver offers no host memory in place of GPU memory: {error}") from error
            raise
        self._handles[handle] = size, on_host
        self._has_used_host |= on_host
        return handle

    def release(self, handle: int) -> None:
        del self._handles[handle]
        driver.call("cuMemRelease", handle)

    def map(self, address: int, handle: int) -> None:
        size, on_host = self._handles[handle]
        self._insist("cuMemMap", address, size, 0, handle, 0)
        self._mappings[address] = size
        self.grant(address, size, self.access(on_host))

    def grant(self, address: int, size: int, access: Any) -> None:
        self._insist("cuMemSetAccess", address, size, access, len(access))

    def unmap(self, address: int) -> None:
        driver.call("cuMemUnmap", address, self._mappings.pop(address))

    def side_by_side(self, handles: list[int]) -> int:
        """Map chunks of one page each, in that order, at new addresses."""
        start = self.reserve(len(handles) * PAGE)
        for index, handle in enumerate(handles):
            self.map(start + index * PAGE, handle)
        return start

    def span(self, *on_host: bool) -> int:
        """A new range with one page for each argument. Each page is a chunk of its own, on the host or the device."""
        return self.side_by_side([self.create(PAGE, where) for where in on_host])

    def lane(self, *on_host: bool) -> tuple[int, list[int]]:
        """As `span`, but each chunk was first mapped at a home address of its own. Returns those too."""
        handles = [self.create(PAGE, where) for where in on_host]
        homes = [self.side_by_side([handle]) for handle in handles]
        return self.side_by_side(handles), homes

    def _insist(self, name: str, *arguments: Any) -> None:
        """WSL can answer NOT_READY, and a wait for the device is said to cure it."""
        for _ in range(_TRIES - 1):
            result = driver.attempt(name, *arguments)
            if not result:
                return
            if result != driver.NOT_READY:
                raise driver.CallError(name, result)
            self.retries += 1
            driver.call("cuCtxSynchronize")
        driver.call(name, *arguments)

    def close(self) -> None:
        """One refusal does not keep the rest from being undone. The stack runs from its last entry to its first."""
        steps = (self.unreserve, self._reservations), (self.release, self._handles), (self.unmap, self._mappings)
        with contextlib.ExitStack() as stack:
            for step, keys in steps:
                for key in keys:
                    stack.callback(step, key)
