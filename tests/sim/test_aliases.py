"""One chunk at several addresses, the cap on mappings, and graphs whose addresses are mapped again."""

import pytest

PAGE = 2 * 2**20
OUT_OF_MEMORY = 2


def mapped(cu, handle, size=PAGE):
    """A new address for the chunk."""
    address = cu.reserve(size)
    cu.map(address, handle, size)
    return address


def remap(cu, address, handle, size=PAGE):
    cu.ok("MemUnmap", address, size)
    cu.map(address, handle, size)


def copy(cu, to, source, size=PAGE):
    stream = cu.stream()
    cu.ok("MemcpyAsync", to, source, size, stream)
    cu.ok("StreamSynchronize", stream)


def copy_of(cu, source, size=PAGE):
    """A new chunk that holds a copy, and an address that it has."""
    handle = cu.create(size)
    address = mapped(cu, handle, size)
    copy(cu, address, source, size)
    return handle, address


@pytest.fixture
def capture(cu, sim):
    """Captures a write to an address. The result launches it, and tells whether that was the same memory."""
    executables = []

    def capture_write(address, size=1):
        stream = cu.stream()
        cu.ok("StreamBeginCapture_v2", stream, 2)
        cu.fill(address, 5, stream, size)
        graph = cu.ask("StreamEndCapture", stream)
        executable = cu.get("GraphInstantiateWithFlags", graph, 0)
        executables.append(executable)
        cu.ok("GraphDestroy", graph)

        def launch():
            cu.ok("GraphLaunch", executable, stream)
            sim.drain()
            found = sim.violations()
            assert all("now holds other memory" in each for each in found), found
            return not found

        return launch

    yield capture_write
    for executable in executables:
        cu.ok("GraphExecDestroy", executable)


@pytest.mark.parametrize(("ordered", "expected"), [(True, [1]), (False, [2])])
def test_a_write_through_an_alias_overtakes_a_read_that_it_is_not_ordered_after(cu, sim, ordered, expected):
    handle, result, reader, writer = cu.create(), cu.alloc(), cu.stream(), cu.stream()
    home, alias = mapped(cu, handle), mapped(cu, handle)
    cu.fill(home, 1)
    sim.drain()
    cu.ok("MemcpyAsync", result, home, 1, reader)
    if ordered:
        cu.ok("StreamWaitEvent", writer, cu.record(reader), 0)
    cu.fill(alias, 2, writer)
    cu.ok("StreamSynchronize", writer)
    sim.drain()
    assert cu.read(result) == expected


@pytest.mark.parametrize(
    ("to", "source", "size", "races"),
    [
        (PAGE, 0, 8, True),
        (PAGE + 7, 0, 8, True),
        (PAGE + 8, 0, 8, False),
        (PAGE - 4, 2 * PAGE - 2, 8, True),
        (0, 2 * PAGE, PAGE + 1, True),
        (8, 2 * PAGE, PAGE, False),
    ],
)
def test_one_copy_must_not_reach_a_byte_that_it_writes_through_an_alias(cu, to, source, size, races):
    base, handle = cu.reserve(4 * PAGE), cu.create()
    for page, chunk in enumerate([handle, handle, cu.create(), cu.create()]):
        cu.map(base + page * PAGE, chunk)
    assert cu.MemcpyAsync(base + to, base + source, size, 0) == races
    assert not races or cu.caught("also reaches through an alias")


def test_a_released_chunk_keeps_its_room_and_its_data_until_its_last_alias_is_unmapped(cu, sim):
    sim.configure(capacity=PAGE)
    handle = cu.create()
    first, *others, last = (mapped(cu, handle) for _ in range(4))
    cu.fill(first, 7)
    sim.drain()
    cu.release(handle)
    for address in (first, *others):
        cu.ok("MemUnmap", address, PAGE)
        assert cu.MemCreate(cu.out, PAGE, cu.properties(), 0) == OUT_OF_MEMORY
    assert cu.read(last) == [7]
    cu.ok("MemUnmap", last, PAGE)
    cu.create()


def test_queued_work_needs_the_alias_that_it_was_issued_on(cu, sim):
    handle = cu.create()
    home, alias = mapped(cu, handle), mapped(cu, handle)
    cu.fill(alias, 1)
    remap(cu, alias, handle)
    sim.drain()
    assert cu.caught("was unmapped") and cu.read(home) == [0]


def test_past_the_cap_on_mappings_access_runs_out_of_memory_until_one_is_unmapped(cu, sim):
    sim.configure(max_mappings=sim.live_objects()["mappings"] + 2)
    base, handle = cu.reserve(3 * PAGE), cu.create()
    cu.map(base, handle)
    cu.map(base + PAGE, handle)
    third = base + 2 * PAGE
    cu.ok("MemMap", third, PAGE, 0, handle, 0)
    assert cu.MemSetAccess(third, PAGE, cu.access(), 1) == OUT_OF_MEMORY
    assert cu.MemSetAccess(base, 3 * PAGE, cu.access(), 1) == OUT_OF_MEMORY
    assert cu.MemsetD8Async(third, 0, 1, 0) and cu.caught("no access")
    cu.ok("MemSetAccess", base, 2 * PAGE, cu.access(cu.device + 1), 1)
    cu.ok("MemUnmap", base, PAGE)
    cu.ok("MemSetAccess", third, PAGE, cu.access(), 1)


def test_every_alias_may_get_its_chunk_back_in_any_order(cu, capture):
    handle, other = cu.create(), cu.create()
    addresses = [mapped(cu, handle) for _ in range(3)]
    launches = [capture(address) for address in addresses]
    for chunk, same in (other, False), (handle, True):
        for address in addresses:
            cu.ok("MemUnmap", address, PAGE)
        for address in addresses:
            cu.map(address, chunk)
        assert [launch() for launch in launches] == [same] * 3


def test_each_graph_wants_the_chunk_that_the_address_had_at_its_own_capture(cu, capture):
    first, second = cu.create(), cu.create()
    address = mapped(cu, first)
    earlier = capture(address)
    remap(cu, address, second)
    later = capture(address)
    remap(cu, address, first)
    assert (earlier(), later()) == (True, False)
    remap(cu, address, second)
    assert (earlier(), later()) == (False, True)


def test_a_copy_through_one_alias_serves_all_of_them_move_after_move(cu, capture):
    handle = cu.create()
    home, alias = mapped(cu, handle), mapped(cu, handle)
    launches = [capture(home), capture(alias)]
    cu.ok("MemUnmap", alias, PAGE)
    for _ in range(3):
        moved, spare = copy_of(cu, home)
        cu.ok("MemUnmap", spare, PAGE)
        remap(cu, home, moved)
        cu.release(handle)
        handle = moved
    cu.map(alias, handle)
    assert [launch() for launch in launches] == [True, True]


def test_the_copy_may_follow_the_mapping_and_the_program_may_then_overwrite_it(cu, capture):
    handle = cu.create()
    home, alias = mapped(cu, handle), mapped(cu, handle)
    launch = capture(home)
    remap(cu, home, cu.create())
    assert not launch()
    copy(cu, home, alias)
    assert launch()
    copy(cu, home, mapped(cu, cu.create()))
    assert launch()


@pytest.mark.parametrize("mistake", [None, "other source", "before the capture", "backwards", "shifted", "wrong order"])
def test_a_chunk_that_was_copied_to_is_the_same_memory_only_if_it_got_the_old_chunks_data(cu, capture, mistake):
    new = cu.create()
    home, spare, between = mapped(cu, cu.create()), mapped(cu, new), mapped(cu, cu.create())
    capture(between)
    if mistake == "before the capture":
        copy(cu, spare, home)
    launch = capture(home)
    copies = {
        None: [(between, home), (spare, between)],
        "other source": [(spare, between), (between, spare)],
        "backwards": [(home, spare)],
        "shifted": [(spare + 512, home)],
        "wrong order": [(spare, between), (between, home)],
    }
    for to, source in copies.get(mistake, []):
        copy(cu, to, source, 4096)
    remap(cu, home, new)
    assert launch() == (mistake is None)


def test_the_pages_of_a_split_or_joined_chunk_are_judged_one_by_one(cu, capture):
    home = mapped(cu, cu.create(2 * PAGE), 2 * PAGE)
    launches = [capture(home), capture(home + PAGE), capture(home, 2 * PAGE)]
    pieces = [copy_of(cu, home)[0], copy_of(cu, home + PAGE)[0]]
    cu.ok("MemUnmap", home, 2 * PAGE)
    for order, same in (pieces[::-1], False), (pieces, True):
        cu.map(home, order[0])
        cu.map(home + PAGE, order[1])
        assert [launch() for launch in launches] == [same] * 3
        cu.ok("MemUnmap", home, 2 * PAGE)
    joined = cu.create(2 * PAGE)
    copy(cu, mapped(cu, joined, 2 * PAGE) + PAGE, mapped(cu, pieces[1]))
    cu.map(home, joined, 2 * PAGE)
    assert [launch() for launch in launches] == [False, True, False]


def test_an_address_that_was_freed_and_reserved_again_is_other_memory(cu, capture):
    handle = cu.create()
    address = mapped(cu, handle)
    launch = capture(address)
    cu.ok("MemUnmap", address, PAGE)
    cu.ok("MemAddressFree", address, PAGE)
    assert cu.get("MemAddressReserve", PAGE, 0, address, 0) == address
    cu.map(address, handle)
    assert not launch()
