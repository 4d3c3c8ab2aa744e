/* Lets kernels dereference device addresses.
 *
 * Device addresses lie in a window of the host's address space, which starts out inaccessible. A kernel's first touch
 * of a mapping faults. If the kernel may use it, the chunk's pages are then mapped there, and the kernel goes on.
 * They stay until they are unmapped, or until a kernel comes that might have no right to them.
 */
#include "compute.h"
#include "history.h"

#include <sys/mman.h>

#define WINDOW_SIZE ((uint64_t)1 << 45)
#define REUSED "was unmapped or freed, and now holds other memory"
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

/* Each mapping that is shown is one of the process's own, of which Linux allows 65,530 by default. */
enum { MOST_SHOWN = 16384 };

static unsigned shown;  /* since all were last hidden */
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

static void hide_all(void) {
    sim_hide(&sim_device_addresses);
    newest = shown = 0;
}

void sim_prepare_window(const struct task *task, uint64_t launched) {
    /* What an earlier kernel of the same graph may see, so may a later one. */
    bool old_enough = newest < task->issued || (launched && launched == viewer.launched);
    if (!old_enough || task->device != viewer.device) hide_all();
    viewer.device = task->device;
    viewer.issued = task->issued;
    viewer.launched = launched;
}

/* Shows the chunk's bytes from `offset` on, at the addresses of `range`. */
static const char *show(struct chunk *chunk, uint64_t offset, struct span range, uint64_t id, bool writable) {
    unsigned char *bytes = sim_chunk_bytes(chunk);
    void *at = (void *)(uintptr_t)range.start;
    if (shown == MOST_SHOWN) hide_all();
    /* An old size of 0 asks for a second mapping of the same pages. */
    if (!bytes || mremap(bytes + offset, 0, range.size, MREMAP_MAYMOVE | MREMAP_FIXED, at) == MAP_FAILED)
        return "the host has no memory for";
    if (!writable) mprotect(at, range.size, PROT_READ);
    shown++;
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
    if (region->type == REGION_ALLOCATED) return reveal_pages(region, sim_space_at(address));
    /* In a mapping that is newer than the kernel's graph, some pages may be the same memory and others not. */
    struct span range = region->span;
    if (region->id > viewer.issued) range = (struct span){.start = address / PAGE * PAGE, .size = PAGE};
    if (!sim_is_same_memory(region, range.start, range.size, viewer.issued, viewer.launched)) return REUSED;
    if (!(region->readers >> viewer.device & 1)) return "has no access right for the device";
    return show(region->chunk, range.start - region->span.start, range, region->id,
                region->writers >> viewer.device & 1);
}
