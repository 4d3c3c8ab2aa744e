"""Each safety step is cut out of a copy of the core, to show that the simulator then catches the hazard."""

from typing import NamedTuple

import pytest

CORRUPTED = "corrupted data"
UNMAPPED = "not mapped"


class Mutation(NamedTuple):
    hazard: str  # the program in hazards.c
    file: str
    step: str  # an expression, in «», with enough around it to occur once
    stand_in: str
    caught: str


MUTATIONS = [
    Mutation(*row)
    for row in [
        ("reuse_by_another_stream", "core/order.c", "put(order, block, «order->on_host» ? NULL", "true", CORRUPTED),
        ("reuse_when_short", "platform/devices.c", "«cp_cu.CtxSynchronize()»", "0", CORRUPTED),
        ("reuse_when_much_is_idle", "core/order.c", "«cp_fence_is_complete(&order->fence)»", "true", CORRUPTED),
        ("recorded_stream", "core/uses.c", "«cp_marker_is_complete(use->marker)»", "true", CORRUPTED),
        (
            "recorded_stream_when_short",
            "core/order.c",
            "«cp_stream_follow(owner->stream, use->marker)»",
            "0",
            CORRUPTED,
        ),
        ("freeing_stream", "core/uses.c", "«stream != own»", "false", CORRUPTED),
        ("unnamed_stream", "core/order.c", "if («block->untracked» &&", "false", CORRUPTED),
        ("earlier_mark", "platform/streams.c", "«stream->marks > since»", "true", CORRUPTED),
        ("legacy_stream", "core/uses.c", "«stream->blocking && own->blocking»", "true", CORRUPTED),
        ("handle_of_a_borrowed_stream", "platform/streams.c", "«model->driver_id != known->driver_id»", "0", CORRUPTED),
        (
            "handle_of_a_lasting_stream",
            "core/order.c",
            "(!marker || «cp_marker_is_complete(marker)»",
            "true",
            CORRUPTED,
        ),
        ("dead_handle", "platform/streams.c", "«named || stream->lasting»", "true", "is destroyed"),
        ("another_device_is_current", "platform/driver.c", "«scope->outer == contexts[device]»", "1", "contexts"),
        ("pinned_reuse", "core/order.c", "if («block->uses» && (order->on_host", "false", CORRUPTED),
        ("trim_under_unknown_work", "platform/devices.c", "«cp_cu.CtxSynchronize()»", "0", UNMAPPED),
        ("peer_access", "core/backing.c", "if («reads_us») backing", "false", "has no access right"),
        ("trim_under_peer_work", "core/state.c", "if (!status) status = cp_wait_for(«devices»)", "1", UNMAPPED),
        ("graph_temporary", "core/order.c", "put(order, block, «block->capture»)", "block->owner", CORRUPTED),
        ("trim_under_a_graph", "core/trim.c", "return «!owner->graph» &&", "true", UNMAPPED),
        ("graph_on_another_stream", "core/miss.c", "«owner->last_free <= order->done»", "true", CORRUPTED),
        ("graph_input", "core/uses.c", "«thread == cp_thread() || thread == block->thread»", "false", CORRUPTED),
        ("miss_during_capture", "platform/driver.c", ".mode = «CU_CAPTURE_MODE_RELAXED»", "0", "unsafe during"),
        ("trim_during_capture", "platform/captures.c", "«cp_stream_is_capturing(stream)»", "false", "is capturing"),
        ("alias_of_another_streams_memory", "core/runs.c", "«cp_may_take(heap->request, heap->range)»", "1", CORRUPTED),
        ("lane_of_a_graph", "core/lanes.c", "«lane->epoch >= horizon»", "true", UNMAPPED),
        ("move_under_work", "relocate/relocate.c", "cp_pool_wait_for(pool, «active»)", "0", "queued work"),
        ("move_under_work", "relocate/rebuild.c", "«CU(StreamSynchronize, CU_STREAM_LEGACY_HANDLE)»", "0", CORRUPTED),
        ("move_of_a_block_in_a_lane", "relocate/rebuild.c", "«cp_backing_repair(&space->backing)»", "0", UNMAPPED),
        (
            "move_of_a_graphs_temporary",
            "relocate/rebuild.c",
            "«!cp_is_reclaimable(pool, span)»",
            "!span->list",
            UNMAPPED,
        ),
    ]
]


@pytest.fixture(scope="module")
def hazards(asan, csrc, tmp_path_factory):
    """The program, on one copy of the core in which a number chooses the step that is left out."""
    folder, replacements = tmp_path_factory.mktemp("mutants"), {}
    for file in {mutation.file for mutation in MUTATIONS}:
        source = (csrc / file).read_text()
        for number, mutation in enumerate(MUTATIONS, 1):
            if mutation.file != file:
                continue
            before, step, after = mutation.step.replace("»", "«").split("«")
            found = source.count(before + step + after)
            assert found == 1, f"{file} has changed: point {mutation.hazard} at the new form of its safety step"
            choice = f"(mutation == {number} ? {mutation.stand_in} : ({step}))"
            source = source.replace(before + step + after, before + choice + after)
        copy = folder / file.replace("/", "-")
        copy.write_text(f"extern int mutation;\n{source}")
        replacements[csrc / file] = copy
    return asan.link("hazards", replacements)


@pytest.mark.parametrize(("number", "mutation"), [*enumerate(MUTATIONS, 1)], ids=[each.hazard for each in MUTATIONS])
def test_the_hazard_is_caught_without_its_safety_step(asan, hazards, number, mutation):
    assert asan.run(hazards, mutation.hazard, 0, leaks=True) == ""
    assert mutation.caught in asan.run(hazards, mutation.hazard, number, leaks=True)
