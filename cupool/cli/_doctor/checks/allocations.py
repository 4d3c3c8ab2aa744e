"""What the pool assumes of the driver's ordinary allocations."""

from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import PAGE, expect_equal, expect_stored
from cupool.cli._doctor.checks.errors import UnavailableError
from cupool.cli._doctor.checks.rig import Rig, fill, new_stream, require_pending
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()


@CHECKS.add(Feature.CONTEXTS, "Freeing ordinary GPU memory does not harm work that still needs it", "cuMemFree")
def free_waits(rig: Rig) -> None:
    """The pool can record no event in a context that is not primary, so there it leaves the waiting to the driver."""
    stream, address = new_stream(), driver.ask("cuMemAlloc_v2", PAGE)
    fill(address, PAGE, 5, stream)
    stream.synchronize()
    work = rig.late_work(stream)
    peek = rig.peek(address, stream)
    work_at_the_free = work.copy()
    driver.call("cuMemFree_v2", address)
    require_pending(work_at_the_free)
    data.scramble(rig.plain(PAGE), PAGE)
    stream.synchronize()
    expect_equal(peek, 5, "a read that was queued before the free")


@CHECKS.add(Feature.MANAGED, "Managed memory can be used on any stream", "cuMemAllocManaged")
def managed(rig: Rig) -> None:
    if not driver.attribute(driver.ATTRIBUTE_MANAGED_MEMORY):
        raise UnavailableError("this GPU has no managed memory")
    stream, address = new_stream(), rig.managed(PAGE)
    words = data.scramble(address, PAGE)
    fill(address, PAGE // 2, 6, stream)
    stream.synchronize()
    words[: words.size // 2] = 0x06060606
    expect_stored(address, words, "managed memory after two streams wrote to it")
