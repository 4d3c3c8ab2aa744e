/* The calls that allocate and free device, managed and pinned memory outside virtual memory management. */
#include "compute.h"
#include "cost.h"
#include "memory.h"
#include "work.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/mman.h>

void sim_release_region(struct region *region) {
    if (region->type == REGION_IMPORTED) {
        struct space *space = sim_space_at(region->span.start);
        sim_hide(&space->span);
        sim_release_space(space);
        free(space);
    }
    if (region->type == REGION_ALLOCATED) sim_leave_pages(region);
    if (region->type == REGION_MANAGED || region->type == REGION_PINNED)
        munmap((void *)(uintptr_t)region->span.start, region->span.size);
    sim_drop_region(region);
}

static void revoke_access(struct region *region, int device) {
    unsigned lost = 1u << device;
    if (!region->chunk->on_host) {
        if (region->device != device) return;
        sim_unlink_peers(device, sim_peers_of(region));
        lost = ~0u;
    }
    region->readers &= ~lost;
    region->writers &= ~lost;
    sim_hide(&region->span);
}

/* Virtual memory belongs to no context, so it stays until it is unmapped and released. But after the primary context's
 * end nothing may use it. */
void sim_destroy_memory(CUcontext context) {
    for (struct region *region = sim_last_region(), *next; region; region = next) {
        next = sim_region_before(region->span.start);
        if (region->type == REGION_MAPPED && sim_is_primary(context)) revoke_access(region, sim_device_of(context));
        if (region->context == context) sim_release_region(region);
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
    sim_pay_allocation(size, type == REGION_PINNED);
    *pointer = pages;
    return CUDA_SUCCESS;
}

static void pay_for_free(const struct region *region) {
    if (!region->chunk) sim_pay_free(region->span.size, region->type != REGION_MANAGED);
    /* A page that other allocations share stays. */
    if (region->chunk && region->chunk->references == 1) sim_pay_free(region->chunk->size, false);
}

/* Waits for the memory's context, as hardware does, and frees it. `types` has one bit per accepted region_type.
 * The address says which context it is in, and Numba counts on freeing with none current. */
static CUresult wait_and_release(uint64_t address, unsigned types) {
    TRY(sim_check_unsafe());
    if (!address) return CUDA_SUCCESS;
    struct region *region = sim_region_at(address);
    REQUIRE_VALUE(region && region->span.start == address && types >> region->type & 1,
                  "%#llx is not the start of a live allocation of this kind", (unsigned long long)address);
    uint64_t id = region->id;
    CUcontext owner = region->context;
    bool on_host = !region->chunk;
    sim_stats.waits++;
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        if (on_host || context == owner || context->enabled_peers >> sim_device_of(owner) & 1)
            sim_finish_context(context);
    region = sim_region_at(address);
    REQUIRE_VALUE(region && region->id == id, "%#llx was freed by two threads at once", (unsigned long long)address);
    pay_for_free(region);
    sim_release_region(region);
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

static _Atomic uint64_t refused_bytes;

uint64_t cusim_take_refused_bytes(void) { return atomic_exchange(&refused_bytes, 0); }

/* A pool that is refused makes room and tries again, or raises an error of its own. */
static bool is_in_cupools_core(const void *code) {
    Dl_info found;
    return dladdr(code, &found) && strstr(found.dli_fname, "/cupool/_core.");
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    ENTER(cuMemAlloc);
    int device = 0;
    TRY(begin_allocation(size, &device));
    struct region *region = sim_allocate(device, size);
    if (!region && !is_in_cupools_core(__builtin_return_address(0))) refused_bytes = size;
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
    REQUIRE_VALUE(sim_is_host_range(start, size), "not host memory");
    if (sim_region_in(start, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (!sim_new_region(REGION_REGISTERED, start, size, device, NULL)) return CUDA_ERROR_OUT_OF_MEMORY;
    sim_pay_allocation(size, true);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer) {
    ENTER(cuMemHostUnregister);
    if (!sim_region_at((uintptr_t)pointer)) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    return wait_and_release((uintptr_t)pointer, 1u << REGION_REGISTERED);
}
