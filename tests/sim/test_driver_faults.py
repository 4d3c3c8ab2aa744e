"""What real drivers have been seen to refuse."""

import ctypes

PAGE = 2 * 2**20
OUT_OF_MEMORY, INVALID_DEVICE, NOT_READY, TOO_MANY_PEERS = 2, 101, 600, 711


def test_mapping_is_not_ready_while_work_is_queued(cu, sim):
    sim.configure(not_ready=True)
    base, handle, block, stream = cu.reserve(PAGE), cu.create(), cu.alloc(), cu.stream()
    for call, *arguments in ("MemMap", base, PAGE, 0, handle, 0), ("MemSetAccess", base, PAGE, cu.access(), 1):
        cu.fill(block, 1, stream)
        assert getattr(cu, call)(*arguments) == NOT_READY
        cu.ok("StreamSynchronize", stream)
        cu.ok(call, *arguments)


def test_a_ninth_peer_is_refused_and_the_earlier_grants_stay(cu, sim):
    base, peers = cu.reserve(PAGE), [*range(8), 9]
    cu.ok("MemMap", base, PAGE, 0, cu.create(), 0)
    grants = (ctypes.c_uint32 * 30)(*(word for device in [cu.device, *peers] for word in (1, device, 3)))
    assert cu.MemSetAccess(base, PAGE, grants, 10) == TOO_MANY_PEERS
    cu.fill(base, 1)
    ninth = cu.get("DevicePrimaryCtxRetain", 9)
    assert cu.CtxEnablePeerAccess(ninth, 0) == TOO_MANY_PEERS
    cu.ok("MemSetAccess", base, PAGE, cu.access(peers[0], flags=0), 1)
    cu.ok("CtxEnablePeerAccess", ninth, 0)


def test_one_pair_cannot_be_peers(cu, sim):
    sim.configure(not_peers=[(9, 8)])
    assert [cu.get("DeviceCanAccessPeer", *pair) for pair in [(8, 9), (9, 8), (8, 7)]] == [0, 0, 1]
    base = cu.reserve(PAGE)
    cu.map(base, cu.create())
    assert [cu.MemSetAccess(base, PAGE, cu.access(peer), 1) for peer in (9, 7)] == [INVALID_DEVICE, 0]
    assert cu.CtxEnablePeerAccess(cu.get("DevicePrimaryCtxRetain", 9), 0) == 217


def test_all_reservations_share_the_address_space(cu, sim):
    sim.configure(address_space=sim.reserved_address_bytes() + 3 * PAGE)
    cu.reserve(2 * PAGE)
    assert cu.MemAddressReserve(cu.out, 2 * PAGE, 0, 0, 0) == OUT_OF_MEMORY
    cu.reserve(PAGE)


def test_a_hint_is_honoured_where_the_addresses_are_free(cu):
    hint = cu.reserve(PAGE) + 1000 * PAGE
    first, second = (cu.get("MemAddressReserve", PAGE, 0, hint, 0) for _ in range(2))
    cu.reservations += [(first, PAGE), (second, PAGE)]
    assert first == hint != second
