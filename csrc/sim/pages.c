/* Where cuMemAlloc puts things. A request of 1 MiB or more takes whole 2 MiB pages.
 * Smaller ones share pages: the first gap that fits, in the oldest page that has one. */
#include "cost.h"
#include "memory.h"

enum { UNIT = 512, UNITS = PAGE / UNIT, SMALL_LIMIT = 1 << 20 };

struct pages {
    struct space space;
    struct chunk *chunk; /* kept alive by the regions in it */
    size_t slot;         /* this and the rest are for a shared page */
    uint64_t taken[];    /* one bit per unit */
};

/* A device's shared pages, oldest first, under a binary tree that finds the first with room.
 * gaps[room + slot] >= that page's longest gap in units, and gaps[i] = max(gaps[2 i], gaps[2 i + 1]). */
static struct shelf {
    struct pages **pages; /* NULL where one was freed */
    uint16_t *gaps;
    size_t used, live, room;
} shelves[CUSIM_MAX_DEVICES];

static void set_gap(struct shelf *shelf, size_t slot, unsigned gap) {
    uint16_t *gaps = shelf->gaps;
    size_t node = shelf->room + slot;
    for (gaps[node] = (uint16_t)gap; node /= 2;)
        gaps[node] = gaps[2 * node] > gaps[2 * node + 1] ? gaps[2 * node] : gaps[2 * node + 1];
}

static void shelve(struct shelf *shelf, struct pages *page, unsigned gap) {
    page->slot = shelf->used++;
    shelf->pages[page->slot] = page;
    shelf->live++;
    set_gap(shelf, page->slot, gap);
}

/* Makes sure that one more page can be shelved, dropping the freed slots when they run out. */
static bool make_room(struct shelf *shelf) {
    if (shelf->used < shelf->room) return true;
    struct shelf next = {.room = 16};
    while (next.room < 2 * shelf->live) next.room *= 2;
    next.pages = calloc(1, next.room * (sizeof *next.pages + 2 * sizeof *next.gaps));
    if (!next.pages) return false;
    next.gaps = (uint16_t *)(next.pages + next.room);
    for (size_t slot = 0; slot < shelf->used; slot++)
        if (shelf->pages[slot]) shelve(&next, shelf->pages[slot], shelf->gaps[shelf->room + slot]);
    free(shelf->pages);
    *shelf = next;
    return true;
}

static unsigned units_in(uint64_t size) { return (unsigned)(round_up(size, UNIT) / UNIT); }

static void flip_units(const struct region *region) {
    uint64_t first = region->offset / UNIT, end = first + units_in(region->span.size);
    for (uint64_t unit = first; unit < end; unit++) region->pages->taken[unit / 64] ^= (uint64_t)1 << unit % 64;
}

/* The first unit from `unit` on that is taken, or that is free; UNITS if there is none. */
static unsigned next_unit(const struct pages *page, unsigned unit, bool taken) {
    for (; unit < UNITS; unit = unit / 64 * 64 + 64) {
        uint64_t bits = (taken ? page->taken[unit / 64] : ~page->taken[unit / 64]) >> unit % 64;
        if (bits) return unit + (unsigned)__builtin_ctzll(bits);
    }
    return UNITS;
}

static struct region *place(struct pages *pages, uint64_t offset, uint64_t size) {
    struct region *region =
        sim_new_region(REGION_ALLOCATED, pages->space.span.start + offset, size, pages->chunk->device, pages->chunk);
    if (!region) return NULL;
    region->offset = offset;
    region->pages = pages;
    if (size < SMALL_LIMIT) flip_units(region);
    return region;
}

static struct region *place_in_shared_page(struct shelf *shelf, uint64_t size) {
    unsigned count = units_in(size);
    while (shelf->room && shelf->gaps[1] >= count) {
        size_t node = 1;
        while (node < shelf->room) node = 2 * node + (shelf->gaps[2 * node] < count);
        struct pages *page = shelf->pages[node - shelf->room];
        unsigned longest = 0;
        for (unsigned start = next_unit(page, 0, false), end; start < UNITS; start = next_unit(page, end, false)) {
            end = next_unit(page, start, true);
            if (end - start >= count) return place(page, (uint64_t)start * UNIT, size);
            if (end - start > longest) longest = end - start;
        }
        set_gap(shelf, page->slot, longest);
    }
    return NULL;
}

struct region *sim_allocate(int device, uint64_t size) {
    bool small = size < SMALL_LIMIT;
    struct region *region = small ? place_in_shared_page(&shelves[device], size) : NULL;
    if (region) return region;
    if (size > sim_options.capacity || (small && !make_room(&shelves[device]))) return NULL;
    struct chunk *chunk = sim_new_chunk(device, round_up(size, PAGE));
    if (!chunk) return NULL;
    struct pages *pages = calloc(1, sizeof *pages + (small ? UNITS / 8 : 0));
    if (pages && sim_claim_space(&pages->space, chunk->size, PAGE, 0)) {
        pages->chunk = chunk;
        region = place(pages, 0, size);
        if (!region) sim_release_space(&pages->space);
    }
    if (!region) free(pages);
    if (region) sim_pay_allocation(chunk->size, false);
    if (region && small) shelve(&shelves[device], pages, UNITS);
    sim_drop_chunk(chunk);
    return region;
}

void sim_leave_pages(const struct region *region) {
    struct pages *pages = region->pages;
    struct shelf *shelf = &shelves[region->device];
    if (pages->chunk->references > 1) {
        flip_units(region);
        set_gap(shelf, pages->slot, UNITS);
        return;
    }
    if (region->span.size < SMALL_LIMIT) {
        shelf->pages[pages->slot] = NULL;
        shelf->live--;
        set_gap(shelf, pages->slot, 0);
    }
    sim_release_space(&pages->space);
    free(pages);
}
