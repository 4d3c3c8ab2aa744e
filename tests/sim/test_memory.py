"""Memory: what it holds, what it costs, and each rule's detector."""

import ctypes
import itertools
import random

import pytest

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40
PAGE = 2 * MiB


def test_large_allocations_take_whole_pages_and_small_ones_share(cu, sim):
    large = [cu.alloc(MiB), cu.alloc(PAGE + 1)]
    assert cu.held() == 3 * PAGE
    small = [cu.alloc(512 * KiB) for _ in range(5)]
    assert cu.held() == 5 * PAGE
    cu.ok("MemFree_v2", small[1])
    assert cu.alloc(512 * KiB - 100) == small[1]
    for pointer in large + small:
        cu.ok("MemFree_v2", pointer)
    assert (cu.held(), sim.peak_bytes(cu.device), sim.waits()) == (0, 5 * PAGE, 8)
    sim.reset_peak()
    assert sim.peak_bytes(cu.device) == 0


def test_small_allocations_take_the_oldest_page_with_room(cu):
    quarters = [cu.alloc(PAGE // 4) for _ in range(400)]
    for pointer in quarters[8:200] + quarters[390:391] + quarters[301:303] + quarters[2:3]:
        cu.ok("MemFree_v2", pointer)
    assert cu.alloc(PAGE // 4 + 1) == quarters[301]
    assert [cu.alloc(PAGE // 4), cu.alloc(PAGE // 4)] == [quarters[2], quarters[390]]
    more = [cu.alloc(PAGE // 4) for _ in range(400)]
    cu.ok("MemFree_v2", more[1])
    cu.ok("MemFree_v2", quarters[399])
    assert (cu.alloc(PAGE // 4), cu.held()) == (quarters[399], 152 * PAGE)


def test_allocations_never_overlap(cu):
    generator, live = random.Random(0), {}
    for _ in range(3000):
        size = generator.choice([1, 700, 40_000, 900_000, 3_000_000])
        live[cu.alloc(size)] = size
        if generator.random() < 0.4:
            cu.ok("MemFree_v2", victim := generator.choice(list(live)))
            del live[victim]
    starts = sorted(live)
    assert all(a % 512 == 0 and a + live[a] <= b for a, b in itertools.pairwise(starts))


def test_capacity(cu, sim):
    sim.configure(capacity="8MiB")
    cu.alloc(6 * MiB)
    assert cu.get("MemGetInfo_v2", cu.out) == PAGE
    for size in (PAGE + 1, 2**64 - 1):
        assert cu.MemAlloc_v2(cu.out, size) == 2
    assert cu.MemCreate(cu.out, 2 * PAGE, cu.properties(), 0) == 2
    cu.get("MemAllocManaged", 64 * MiB, 1)
    cu.create()
    assert cu.held() == 72 * MiB


def test_one_handle_at_two_addresses(cu, sim):
    base, handle = cu.reserve(4 * TiB), cu.create()
    cu.map(base, handle)
    cu.map(base + PAGE, handle)
    cu.release(handle)
    cu.fill(base + PAGE - 1, 9, size=2)
    sim.drain()
    assert cu.read(base, 2) + cu.read(base + 2 * PAGE - 2, 2) == [9, 0, 0, 9]
    cu.ok("MemUnmap", base, PAGE)
    assert cu.held() == PAGE
    cu.ok("MemUnmap", base + PAGE, PAGE)
    assert cu.held() == 0


def test_a_hundred_thousand_mappings(cu, sim):
    count, before = 100_000, sim.live_objects()["mappings"]
    reserved = sim.reserved_address_bytes()
    base, handle = cu.reserve(count * PAGE), cu.create()
    map_page = cu.MemMap
    assert not any(map_page(base + i * PAGE, PAGE, 0, handle, 0) for i in range(count))
    assert (sim.live_objects()["mappings"], sim.reserved_address_bytes()) == (before + count, reserved + count * PAGE)
    cu.ok("MemUnmap", base, count * PAGE)
    assert sim.live_objects()["mappings"] == before


def test_counted_memory_costs_the_host_nothing(cu, sim):
    sim.configure(capacity="2TiB", data=False)
    pointer = cu.alloc(TiB)
    cu.fill(pointer, 1, size=TiB)
    sim.drain()
    assert (cu.held(), cu.read(pointer)) == (TiB, [0])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("MemAddressReserve(cu.out, PAGE + 1, 0, 0, 0)", "multiples of the host's page"),
        ("MemAddressReserve(cu.out, PAGE, 0, 1, 0)", "multiples of the host's page"),
        ("MemAddressReserve(cu.out, PAGE, 3, 0, 0)", "power of two"),
        ("MemAddressReserve(cu.out, PAGE, 0, 0, 1)", "flags"),
        ("MemAddressFree(base, PAGE)", "not exactly one reservation"),
        ("MemAddressFree(base, 8 * PAGE)", "still has mappings"),
        ("MemCreate(cu.out, PAGE // 2, cu.properties(), 0)", "granularity"),
        ("MemCreate(cu.out, PAGE, bytes(32), 0)", "PINNED"),
        ("MemMap(base + 4 * PAGE, PAGE, PAGE, handle, 0)", "offset"),
        ("MemMap(base + 4 * PAGE, PAGE, 0, handle, 0)", "whole handle"),
        ("MemMap(base + 4 * PAGE + 4096, 2 * PAGE, 0, handle, 0)", "granularity"),
        ("MemMap(base + 7 * PAGE, 2 * PAGE, 0, handle, 0)", "not within one reservation"),
        ("MemMap(plain, 2 * PAGE, 0, handle, 0)", "not within one reservation"),
        ("MemMap(base + PAGE, 2 * PAGE, 0, handle, 0)", "already mapped"),
        ("MemMap(base + 4 * PAGE, 2 * PAGE, 0, 12345, 0)", "not a live allocation handle"),
        ("MemRelease(12345)", "not a live allocation handle"),
        ("MemUnmap(base, PAGE)", "only part of a mapping"),
        ("MemUnmap(base + PAGE, PAGE)", "only part of a mapping"),
        ("MemUnmap(base, 3 * PAGE)", "not mapped"),
        ("MemUnmap(plain, 2 * PAGE)", "not mapped"),
        ("MemSetAccess(base, 3 * PAGE, cu.access(), 1)", "not mapped"),
        ("MemAlloc_v2(cu.out, 0)", "size is 0"),
        ("MemFree_v2(plain + 512)", "not the start"),
        ("MemFree_v2(base)", "not the start"),
        ("MemFreeHost(plain)", "not the start"),
        ("MemsetD8Async(base, 0, 2 * PAGE + 1, 0)", "not mapped"),
        ("MemsetD8Async(plain, 0, 2 * PAGE + 1, 0)", "past the end"),
        ("MemcpyDtoH_v2(bytes(8), base + 4 * PAGE, 8)", "source.*not mapped"),
        ("MemcpyDtoH_v2(0, base, 8)", "destination.*not mapped"),
        ("IpcGetMemHandle(bytes(64), base)", "legacy IPC"),
        ("MemAdvise_v2(plain, 8, 1, 2)", "managed"),
    ],
)
def test_a_breach_fails_and_is_recorded(cu, call, words):
    base, handle, plain = cu.reserve(8 * PAGE), cu.create(2 * PAGE), cu.alloc(2 * PAGE)
    cu.map(base, handle, 2 * PAGE)
    cu.alloc(2 * PAGE)
    assert eval(f"cu.{call}", {"cu": cu, "base": base, "handle": handle, "plain": plain, "PAGE": PAGE}) == 1
    assert cu.caught(words)
    assert cu.read(base + 2 * PAGE - 1) == [0]


def test_a_double_free(cu):
    pointer = cu.alloc()
    assert [cu.MemFree_v2(pointer), cu.MemFree_v2(pointer)] == [0, 1]
    assert cu.caught("cuMemFree: .* not the start")


def test_access_is_per_mapping_and_per_device(cu):
    base, handle, peer = cu.reserve(PAGE), cu.create(), cu.device + 1
    cu.map(base, handle)
    cu.ok("MemUnmap", base, PAGE)
    cu.ok("MemMap", base, PAGE, 0, handle, 0)
    assert cu.MemsetD8Async(base, 0, 1, 0) and cu.caught("no access")
    cu.ok("MemSetAccess", base, PAGE, cu.access(flags=1), 1)
    assert cu.read(base) == [0]
    assert cu.MemsetD8Async(base, 0, 1, 0) and cu.caught("no access")

    owner = cu.get("CtxGetCurrent")
    cu.ok("CtxSetCurrent", context := cu.get("DevicePrimaryCtxRetain", peer))
    cu.ok("CtxEnablePeerAccess", owner, 0)
    target = cu.alloc()
    assert cu.Memcpy(target, base, 1) and cu.caught("no access")
    cu.ok("MemcpyPeer", target, context, base, owner, 1)
    cu.ok("MemSetAccess", base, PAGE, cu.access(peer), 1)
    cu.ok("Memcpy", target, base, 1)


def test_a_grant_makes_no_context_and_needs_peers(cu, sim):
    base = cu.reserve(PAGE)
    cu.map(base, cu.create())
    cu.ok("MemSetAccess", base, PAGE, cu.access(cu.device + 1), 1)
    assert cu.device + 1 not in sim.active_contexts()
    sim.configure(peers=False)
    assert cu.MemSetAccess(base, PAGE, cu.access(cu.device + 1), 1) == 101


@pytest.mark.parametrize("remap", [False, True])
def test_unmapping_under_queued_work(cu, sim, remap):
    base, stream = cu.reserve(PAGE), cu.stream()
    cu.map(base, cu.create())
    cu.fill(base, 1, stream)
    cu.ok("MemUnmap", base, PAGE)
    if remap:
        cu.map(base, cu.create())
    assert (sim.waits(), sim.violations()) == (0, [])
    sim.drain()
    assert cu.caught("cuMemsetD8Async: by the time the queued work ran")


def test_freeing_waits_for_queued_work(cu, sim):
    source, stream, pinned_before = cu.alloc(), cu.stream(), sim.pinned_bytes()
    pinned = cu.get("MemHostAlloc", 100, 1)
    assert sim.pinned_bytes() == pinned_before + 100
    cu.fill(source, 5, stream)
    cu.ok("MemcpyDtoHAsync_v2", pinned, source, 1, stream)
    assert ctypes.string_at(pinned, 1) == b"\0"
    cu.ok("MemFree_v2", source)
    assert ctypes.string_at(pinned, 1) == b"\5"
    cu.fill(pinned, 6, stream)
    cu.ok("MemFreeHost", pinned)
    assert (cu.StreamQuery(stream), sim.waits(), sim.pinned_bytes()) == (0, 2, pinned_before)


def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once(cu, sim):
    target, pinned, pageable = cu.alloc(), cu.get("MemHostAlloc", 1, 0), ctypes.create_string_buffer(1)
    for offset, source in enumerate([pinned, ctypes.addressof(pageable)]):
        ctypes.memset(source, 1, 1)
        cu.ok("MemcpyHtoDAsync_v2", target + offset, source, 1, 0)
        ctypes.memset(source, 2, 1)
    sim.drain()
    assert cu.read(target, 2) == [2, 1]


def test_legacy_ipc_is_for_plain_allocations(cu):
    plain, mapped = cu.alloc(), cu.reserve(PAGE)
    cu.map(mapped, cu.create())
    assert [cu.get("PointerGetAttribute", 10, pointer) for pointer in (plain, mapped)] == [1, 0]
    cu.ok("IpcGetMemHandle", ctypes.create_string_buffer(64), plain)


def test_without_virtual_memory(cu, sim):
    sim.configure(vmm=False)
    assert cu.get("DeviceGetAttribute", 102, cu.device) == 0
    assert cu.MemAddressReserve(cu.out, PAGE, 0, 0, 0) == cu.MemCreate(cu.out, PAGE, cu.properties(), 0) == 801


def test_as_on_wsl(cu, sim):
    sim.configure(rdma_fails=True, max_reservation="1GiB")
    assert cu.MemAddressReserve(cu.out, 2 * GiB, 0, 0, 0) == 2
    base = cu.reserve(GiB)
    cu.map(base, cu.create())
    cu.ok("MemMap", base + PAGE, PAGE, 0, cu.create(rdma=True), 0)
    assert cu.get("DeviceGetAttribute", 110, cu.device) == 1
    assert cu.MemSetAccess(base + PAGE, PAGE, cu.access(), 1) == 999
