/* What a kernel that computes may touch.
 * Memory stays in the window until it is unmapped, or until a kernel comes that might have no right to it. */
#include "compute.h"
#include "history.h"

#define REUSED "was unmapped or freed, and now holds other memory"

static uint64_t newest; /* the highest id of any memory shown, or 0 if none was */
static struct {
    int device;
    uint64_t issued, launched;
} viewer;

void sim_prepare_window(const struct task *task, uint64_t launched) {
    /* What an earlier kernel of the same graph may see, so may a later one. */
    bool old_enough = newest < task->issued || (launched && launched == viewer.launched);
    if (!old_enough || task->device != viewer.device) {
        sim_hide_all();
        newest = 0;
    }
    viewer.device = task->device;
    viewer.issued = task->issued;
    viewer.launched = launched;
}

/* Shows the chunk's bytes from `offset` on, at the addresses of `range`. */
static const char *show(struct chunk *chunk, uint64_t offset, struct span range, uint64_t id, bool writable) {
    unsigned char *bytes = sim_chunk_bytes(chunk);
    if (!bytes || !sim_show(bytes + offset, &range, writable)) return "the host has no memory for";
    if (id > newest) newest = id;
    return NULL;
}

/* As on hardware, all the pages behind a cuMemAlloc are within reach while any allocation is in them. */
static const char *reveal_pages(const struct region *region, const struct space *pages) {
    if (pages->id > viewer.issued) return REUSED;
    if (region->device != viewer.device && !sim_peer_is_enabled(viewer.device, region->device))
        return "is on a device to which peer access is not enabled";
    return show(region->chunk, 0, pages->span, pages->id, true);
}

const char *sim_reveal(uint64_t address) {
    const struct region *region = sim_is_device_address(address) ? sim_region_in(address / PAGE * PAGE, PAGE) : NULL;
    if (!region) return "is not mapped";
    if (region->type != REGION_MAPPED) return reveal_pages(region, sim_space_at(address));
    /* In a mapping that is newer than the kernel's graph, some pages may be the same memory and others not. */
    struct span range = region->span;
    if (region->id > viewer.issued) range = (struct span){.start = address / PAGE * PAGE, .size = PAGE};
    if (!sim_is_same_memory(region, range.start, range.size, viewer.issued, viewer.launched)) return REUSED;
    if (!(region->readers >> viewer.device & 1)) return "has no access right for the device";
    return show(region->chunk, range.start - region->span.start, range, region->id,
                region->writers >> viewer.device & 1);
}
