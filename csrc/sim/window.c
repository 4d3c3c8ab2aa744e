/* Lets kernels dereference device addresses.
 *
 * Device addresses lie in a window of the host's address space, which starts out inaccessible. A kernel's first touch
 * of a mapping faults, and if reach.c allows it, the chunk's pages are shown there.
 */
#include "compute.h"

#include <sys/mman.h>

#define WINDOW_SIZE ((uint64_t)1 << 45)
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

/* Each range that is shown is one of the process's own mappings, of which Linux allows 65,530 by default. */
enum { MOST_SHOWN = 16384 };

static struct span window;
static unsigned shown; /* since all were last hidden */

const struct span *sim_open_window(void) {
    void *start = mmap(NULL, WINDOW_SIZE + PAGE, PROT_NONE, UNBACKED, -1, 0);
    if (start == MAP_FAILED) return NULL;
    window = (struct span){.start = round_up((uintptr_t)start, PAGE), .size = WINDOW_SIZE};
    return &window;
}

void *sim_shareable_pages(uint64_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void sim_hide(const struct span *range) {
    if (!shown) return;
    uint64_t first = range->start / PAGE * PAGE, end = round_up(span_end(range), PAGE);
    mmap((void *)(uintptr_t)first, end - first, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
}

void sim_hide_all(void) {
    sim_hide(&window);
    shown = 0;
}

bool sim_show(void *pages, const struct span *range, bool writable) {
    void *at = (void *)(uintptr_t)range->start;
    if (shown == MOST_SHOWN) sim_hide_all();
    /* An old size of 0 asks for a second mapping of the same pages. */
    if (mremap(pages, 0, range->size, MREMAP_MAYMOVE | MREMAP_FIXED, at) == MAP_FAILED) return false;
    if (!writable) mprotect(at, range->size, PROT_READ);
    shown++;
    return true;
}
