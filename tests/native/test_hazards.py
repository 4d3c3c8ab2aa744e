"""Each protection is cut out of a copy of the core, to show that the simulator then catches the hazard."""

import pytest

CORRUPTED = "corrupted data"
UNMAPPED = "by the time the queued work ran"

# The program in hazards.c, the file, the protection, what takes its place, and what must be caught.
MUTATIONS = [
    ("reuse_by_another_stream", "order.c", "&user->shelf, user->done,", "&user->shelf, UINT64_MAX,", CORRUPTED),
    ("reuse_when_short", "users.c", "!cp_cu.StreamWaitEvent(waiter->handle, mark->event, 0)", "true", CORRUPTED),
    ("recorded_stream", "pool.c", "cp_order_use(&pool->space.order, block, &caller)", "CP_OK", CORRUPTED),
    ("freeing_stream", "order.c", "add_freeing_users(order, block, &callers[i]);", "", CORRUPTED),
    ("reused_handle", "users.c", "CU(StreamGetId, handle, &id)", "CP_OK", CORRUPTED),
    ("dead_handle", "users.c", "(supplied || user->kind != CP_FLEETING)", "true", "is destroyed"),
    ("trim_under_unseen_work", "captures.c", "cp_cu.CtxSynchronize()", "0", UNMAPPED),
    ("trim_under_peer_work", "captures.c", "devices &= devices - 1", "devices = 0", UNMAPPED),
    ("peer_access", "backing.c", "able && owner == device", "false", "has no access right"),
    ("graph_temporary", "users.c", "CP_GRAPH && user->gone", "CP_GRAPH", CORRUPTED),
    ("graph_input", "order.c", "if (!cp_open_captures) return CP_OK;", "return CP_OK;", CORRUPTED),
    ("pinned_reuse", "pool.c", "if (order->host) request.taker = NULL;", "", CORRUPTED),
    ("miss_during_capture", "users.c", "&& cp_stream_is_plain(user->handle)) {", ") {", "the stream is capturing"),
    ("miss_during_capture", "driver.c", ".mode = CU_CAPTURE_MODE_RELAXED", ".mode = 0", "unsafe during"),
    ("trim_during_capture", "captures.c", "cp_captures_hold() ?", "cp_captures_hold() && 0 ?", "is capturing"),
    ("another_device_is_current", "driver.c", "scope->outer == contexts[device]", "true", "different contexts"),
]


@pytest.mark.parametrize(
    ("hazard", "file", "protection", "stand_in", "caught"), MUTATIONS, ids=[f"{row[0]}-{row[1]}" for row in MUTATIONS]
)
def test_the_hazard_is_caught_without_its_protection(asan, csrc, tmp_path, hazard, file, protection, stand_in, caught):
    source = (csrc / "core" / file).read_text()
    assert source.count(protection) == 1, f"{file} has changed: point this mutation at the protection's new form"
    (tmp_path / file).write_text(source.replace(protection, stand_in))
    assert asan.run("hazards", hazard, leaks=True) == ""
    assert caught in asan.run("hazards", hazard, replacement=tmp_path / file, leaks=True)
