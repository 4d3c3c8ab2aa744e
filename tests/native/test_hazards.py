"""Each protection is cut out of a copy of the core, to show that the simulator then catches the hazard."""

import pytest

CORRUPTED = "corrupted data"
UNMAPPED = "by the time the queued work ran"

# The program in hazards.c, the file, the protection, what takes its place, and what must be caught.
MUTATIONS = [
    ("reuse_by_another_stream", "reclaim.c", "free_list, done,", "free_list, UINT64_MAX,", CORRUPTED),
    (
        "reuse_under_unknown_work",
        "reclaim.c",
        "devices, CP_ALL_STREAMS",
        "devices, order->owners.all->next->handle",
        CORRUPTED,
    ),
    ("reuse_when_short", "timeline.c", "CU(StreamWaitEvent, stream, fence->events[each], 0)", "CP_OK", CORRUPTED),
    ("recorded_stream", "pool.c", "cp_order_use(&pool->order, block, &caller)", "CP_OK", CORRUPTED),
    ("freeing_stream", "order.c", "add_freeing_owners(order, block, &callers[i]);", ";", CORRUPTED),
    ("reused_handle", "owners.c", "CU(StreamGetId, handle, &id)", "CP_OK", CORRUPTED),
    ("dead_handle", "reclaim.c", "owner->kind != CP_BORROWED_STREAM", "true", "is destroyed"),
    ("trim_under_unknown_work", "devices.c", "cp_cu.CtxSynchronize()", "0", UNMAPPED),
    ("trim_under_peer_work", "reclaim.c", "CP_TRY(cp_find_devices_in_use(device, devices))", "", UNMAPPED),
    ("peer_access", "backing.c", "if (reads_us) backing", "if (false) backing", "has no access right"),
    ("graph_temporary", "reclaim.c", " || owner->graphs) continue", ") continue", CORRUPTED),
    ("graph_input", "order.c", "if (!cp_open_captures) return CP_OK;", "return CP_OK;", CORRUPTED),
    ("pinned_reuse", "reclaim.c", "use->owner->timeline.done < block->freed_at", "false", CORRUPTED),
    ("miss_during_capture", "reclaim.c", "cp_owners_check_no_capture(&order->owners, true)", "false", "is capturing"),
    ("miss_during_capture", "driver.c", ".mode = CU_CAPTURE_MODE_RELAXED", ".mode = 0", "unsafe during"),
    ("trim_during_capture", "captures.c", "    return captures;", "    return captures = NULL;", "is capturing"),
    ("another_device_is_current", "driver.c", "scope->outer == contexts[device]", "true", "different contexts"),
]


@pytest.mark.parametrize(
    ("hazard", "file", "protection", "stand_in", "caught"), MUTATIONS, ids=[f"{row[0]}-{row[1]}" for row in MUTATIONS]
)
def test_the_hazard_is_caught_without_its_protection(asan, csrc, tmp_path, hazard, file, protection, stand_in, caught):
    source = next(path for layer in ("platform", "core") for path in csrc.glob(f"{layer}/{file}")).read_text()
    assert source.count(protection) == 1, f"{file} has changed: point this mutation at the protection's new form"
    (tmp_path / file).write_text(source.replace(protection, stand_in))
    assert asan.run("hazards", hazard, leaks=True) == ""
    assert caught in asan.run("hazards", hazard, replacement=tmp_path / file, leaks=True)
