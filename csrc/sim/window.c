/* Lets kernels dereference device addresses.
 *
 * Device addresses lie in a window of the host's address space, which starts out inaccessible. A kernel's first touch
 * of a mapping faults. If the kernel may use it, the chunk's pages are then mapped there, and the kernel goes on.
 * They stay until they are unmapped, or until a kernel comes that might have no right to them.
 */
#include "compute.h"
#include "memory.h"

#include <sys/mman.h>

#define WINDOW_SIZE ((uint64_t)1 << 45)
#define REUSED "was unmapped or freed, and now holds other memory"
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static uint64_t newest; /* the highest id of any memory shown, or 0 if none was */
static struct {
    int device;
    uint64_t issued, launched;
} viewer;

bool sim_open_window(void) {
    void *window = mmap(NULL, WINDOW_SIZE + PAGE, PROT_NONE, UNBACKED, -1, 0);
    if (window == MAP_FAILED) return false;
    sim_move_device_addresses(round_up((uintptr_t)window, PAGE), WINDOW_SIZE);
    return true;
}

void *sim_shareable_pages(uint64_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void sim_hide(const struct span *range) {
    if (!newest) return;
    uint64_t first = range->start / PAGE * PAGE, end = round_up(span_end(range), PAGE);
    mmap((void *)(uintptr_t)first, end - first, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
}

void sim_prepare_window(const struct task *task, uint64_t launched) {
    /* What an earlier kernel of the same graph may see, so may a later one. */
    bool old_enough = newest < task->issued || (launched && launched == viewer.launched);
    if (!old_enough || task->device != viewer.device) {
        sim_hide(&sim_device_addresses);
        newest = 0;
    }
    viewer.device = task->device;
    viewer.issued = task->issued;
    viewer.launched = launched;
}

static const char *show(struct chunk *chunk, uint64_t start, uint64_t id, bool writable) {
    unsigned char *bytes = sim_chunk_bytes(chunk);
    void *at = (void *)(uintptr_t)start;
    /* An old size of 0 asks for a second mapping of the same pages. */
    if (!bytes || mremap(bytes, 0, chunk->size, MREMAP_MAYMOVE | MREMAP_FIXED, at) == MAP_FAILED)
        return "the host has no memory for";
    if (!writable) mprotect(at, chunk->size, PROT_READ);
    if (id > newest) newest = id;
    return NULL;
}

/* As on hardware, all the pages behind a cuMemAlloc are within reach while any allocation is in them. */
static const char *reveal_pages(const struct region *region, const struct space *pages) {
    if (pages->id > viewer.issued) return REUSED;
    if (region->device != viewer.device && !sim_peer_is_enabled(viewer.device, region->device))
        return "is on a device to which peer access is not enabled";
    return show(region->chunk, pages->span.start, pages->id, true);
}

const char *sim_reveal(uint64_t address) {
    const struct region *region = sim_is_device_address(address) ? sim_region_in(address / PAGE * PAGE, PAGE) : NULL;
    if (!region) return "is not mapped";
    if (region->type == REGION_ALLOCATED) return reveal_pages(region, sim_space_at(address));
    if (!sim_is_same_memory(region, viewer.issued, viewer.launched)) return REUSED;
    if (!(region->readers >> viewer.device & 1)) return "has no access right for the device";
    return show(region->chunk, region->span.start, region->id, region->writers >> viewer.device & 1);
}
