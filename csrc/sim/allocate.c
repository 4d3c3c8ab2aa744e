/* cuMemAlloc, and managed and pinned memory.
 * A request of 1 MiB or more takes whole 2 MiB pages. Smaller ones share a page, by first fit. */
#include "memory.h"
#include "work.h"

#include <sys/mman.h>

enum { UNIT = 512, UNITS = PAGE / UNIT, SMALL_LIMIT = 1 << 20 };

struct pages {
    struct space space;
    struct chunk *chunk; /* kept alive by the regions in it */
    struct pages *next;  /* this and the rest are for a shared page */
    unsigned no_room_for;
    uint64_t taken[]; /* one bit per unit */
};

static struct pages *shared[CUSIM_MAX_DEVICES];

static unsigned units_in(uint64_t size) { return (unsigned)(round_up(size, UNIT) / UNIT); }

static void flip_units(struct pages *page, const struct region *region) {
    uint64_t first = region->offset / UNIT, end = first + units_in(region->span.size);
    for (uint64_t unit = first; unit < end; unit++) page->taken[unit / 64] ^= (uint64_t)1 << unit % 64;
}

/* The first of `count` free units in a row, or -1. */
static int find_units(struct pages *page, unsigned count) {
    if (count >= page->no_room_for) return -1;
    for (unsigned unit = 0, first = 0; unit < UNITS;) {
        uint64_t word = page->taken[unit / 64];
        bool taken = word >> unit % 64 & 1;
        unit += unit % 64 == 0 && (word == 0 || word == UINT64_MAX) ? 64 : 1;
        if (taken) first = unit;
        if (unit - first >= count) return (int)first;
    }
    page->no_room_for = count;
    return -1;
}

static struct region *place(struct pages *pages, uint64_t offset, uint64_t size) {
    struct region *region =
        sim_new_region(REGION_ALLOCATED, pages->space.span.start + offset, size, pages->chunk->device, pages->chunk);
    if (!region) return NULL;
    region->offset = offset;
    region->pages = pages;
    if (size < SMALL_LIMIT) flip_units(pages, region);
    return region;
}

static struct region *allocate(int device, uint64_t size) {
    bool small = size < SMALL_LIMIT;
    struct pages **link = &shared[device];
    for (; small && *link; link = &(*link)->next) {
        int unit = find_units(*link, units_in(size));
        if (unit >= 0) return place(*link, (uint64_t)unit * UNIT, size);
    }
    struct chunk *chunk = size <= sim_options.capacity ? sim_new_chunk(device, round_up(size, PAGE)) : NULL;
    if (!chunk) return NULL;
    struct region *region = NULL;
    struct pages *pages = calloc(1, sizeof *pages + (small ? UNITS / 8 : 0));
    if (pages && sim_claim_space(&pages->space, chunk->size, PAGE, 0)) {
        pages->chunk = chunk;
        pages->no_room_for = UNITS;
        if (!(region = place(pages, 0, size))) sim_release_space(&pages->space);
    }
    if (!region) free(pages);
    if (region && small) *link = pages;
    sim_drop_chunk(chunk);
    return region;
}

static void leave_pages(const struct region *region) {
    struct pages *pages = region->pages;
    bool small = region->span.size < SMALL_LIMIT;
    if (pages->chunk->references > 1) {
        flip_units(pages, region);
        pages->no_room_for = UNITS;
        return;
    }
    if (small) {
        struct pages **link = &shared[region->device];
        while (*link != pages) link = &(*link)->next;
        *link = pages->next;
    }
    sim_release_space(&pages->space);
    free(pages);
}

static void release(struct region *region) {
    if (region->type == REGION_ALLOCATED) leave_pages(region);
    if (region->type == REGION_MANAGED || region->type == REGION_PINNED)
        munmap((void *)(uintptr_t)region->span.start, region->span.size);
    sim_drop_region(region);
}

/* Virtual memory belongs to no context, so it stays until it is unmapped and released; but nothing may use it. */
void sim_destroy_memory(int device) {
    struct region *region;
    for (uint64_t end = UINT64_MAX; end && (region = sim_region_in(0, end));) {
        end = region->span.start;
        if (region->device != device) continue;
        region->readers = region->writers = 0;
        if (region->type != REGION_MAPPED) release(region);
    }
}

static CUresult begin_allocation(size_t size, int *device) {
    CUcontext context;
    TRY(sim_need_context(&context));
    TRY(sim_check_unsafe());
    REQUIRE_VALUE(size, "the size is 0");
    *device = sim_device_of(context);
    return CUDA_SUCCESS;
}

static CUresult allocate_on_host(enum region_type type, size_t size, void **pointer) {
    int device = 0;
    TRY(begin_allocation(size, &device));
    void *pages = sim_host_pages(size);
    if (!pages) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!sim_new_region(type, (uintptr_t)pages, size, device, NULL)) {
        munmap(pages, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *pointer = pages;
    return CUDA_SUCCESS;
}

/* Waits for the memory's device, as hardware does, and frees it. `types` has one bit per accepted region_type.
 * The address says which context it is in, and Numba counts on freeing with none current. */
static CUresult wait_and_release(uint64_t address, unsigned types) {
    TRY(sim_check_unsafe());
    if (!address) return CUDA_SUCCESS;
    struct region *region = sim_region_at(address);
    REQUIRE_VALUE(region && region->span.start == address && types >> region->type & 1,
                  "%#llx is not the start of a live allocation of this kind", (unsigned long long)address);
    uint64_t id = region->id;
    int owner = region->device;
    bool on_host = !region->chunk;
    sim_stats.waits++;
    for (int device = 0; device < CUSIM_MAX_DEVICES; device++)
        if (on_host || device == owner || sim_contexts[device].enabled_peers >> owner & 1)
            sim_finish_context(&sim_contexts[device]);
    region = sim_region_at(address);
    REQUIRE_VALUE(region && region->id == id, "%#llx was freed by two threads at once", (unsigned long long)address);
    release(region);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER(cuMemGetInfo);
    CUcontext context;
    TRY(sim_need_context(&context));
    if (free_bytes) *free_bytes = sim_free_bytes(sim_device_of(context));
    if (total_bytes) *total_bytes = sim_options.capacity;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    ENTER(cuMemAlloc);
    int device = 0;
    TRY(begin_allocation(size, &device));
    struct region *region = allocate(device, size);
    if (!region) return CUDA_ERROR_OUT_OF_MEMORY;
    *pointer = region->span.start;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    ENTER(cuMemAllocManaged);
    REQUIRE_VALUE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, "flags must be an attach mode");
    void *pages;
    TRY(allocate_on_host(REGION_MANAGED, size, &pages));
    *pointer = (uintptr_t)pages;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    ENTER(cuMemFree);
    return wait_and_release(pointer, 1u << REGION_ALLOCATED | 1u << REGION_MANAGED);
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    ENTER(cuMemHostAlloc);
    REQUIRE_VALUE(flags < 8, "%#x has unknown flags", flags);
    return allocate_on_host(REGION_PINNED, size, pointer);
}

CUresult cuMemFreeHost(void *pointer) {
    ENTER(cuMemFreeHost);
    return wait_and_release((uintptr_t)pointer, 1u << REGION_PINNED);
}

CUresult cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags) {
    ENTER(cuMemHostRegister);
    int device = 0;
    TRY(begin_allocation(size, &device));
    REQUIRE_VALUE(flags < 16, "%#x has unknown flags", flags);
    uint64_t start = (uintptr_t)pointer;
    REQUIRE_VALUE(start && start < FIRST_DEVICE_ADDRESS && size < FIRST_DEVICE_ADDRESS - start, "not host memory");
    if (sim_region_in(start, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    return sim_new_region(REGION_REGISTERED, start, size, device, NULL) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemHostUnregister(void *pointer) {
    ENTER(cuMemHostUnregister);
    if (!sim_region_at((uintptr_t)pointer)) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    return wait_and_release((uintptr_t)pointer, 1u << REGION_REGISTERED);
}
