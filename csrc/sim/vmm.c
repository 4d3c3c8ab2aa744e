/* Virtual memory management: reservations, handles, mappings and access rights. */
#include "compute.h"
#include "cost.h"
#include "history.h"
#include "work.h"

#include <unistd.h>

static uint64_t page_tables; /* the mappings that have them, which the option max_mappings caps */

static CUresult check_allowed(void) { return sim_options.vmm ? sim_check_unsafe() : CUDA_ERROR_NOT_SUPPORTED; }

static bool is_host(CUmemLocation location) {
    return location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA || location.type == CU_MEM_LOCATION_TYPE_HOST;
}

/* A host without NUMA has one node, named 0. */
static int node_count(void) { return sim_options.host_nodes ? sim_options.host_nodes : 1; }

/* The driver has no call that lists the nodes, so naming one that is missing is an error but no violation. */
static CUresult check_location(CUmemLocation location) {
    if (location.type == CU_MEM_LOCATION_TYPE_HOST) return sim_need_version(13000);
    if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
        TRY(sim_need_version(12020));
        return location.id >= 0 && location.id < node_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    }
    REQUIRE_VALUE(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location is neither a device nor the host");
    return sim_check_device(location.id);
}

static CUresult check_properties(const CUmemAllocationProp *properties) {
    REQUIRE_VALUE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
                  "the allocation type must be PINNED");
    TRY(check_location(properties->location));
    if (properties->location.type == CU_MEM_LOCATION_TYPE_HOST)
        REQUIRE_VALUE(!properties->requestedHandleTypes, "memory located at HOST cannot be shared");
    return CUDA_SUCCESS;
}

static struct chunk *new_chunk(CUmemLocation location, size_t size) {
    if (!is_host(location)) return sim_new_chunk(location.id, size);
    CUcontext context = sim_top_context();
    int device = context ? sim_device_of(context) : 0;
    if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) return sim_new_host_chunk(device, location.id, size);
    struct chunk *chunk = NULL;
    for (int node = 0; node < node_count() && !chunk; node++) chunk = sim_new_host_chunk(device, node, size);
    return chunk;
}

/* The device whose work a call on this chunk may wait for. Any may be using a chunk on the host. */
static int device_behind(const struct chunk *chunk) { return chunk->on_host ? ANY_DEVICE : chunk->device; }

static CUresult find_chunk(CUmemGenericAllocationHandle handle, struct chunk **chunk) {
    *chunk = sim_object(KIND_CHUNK, handle);
    REQUIRE_VALUE(*chunk && (*chunk)->handle_references, "%#llx is not a live allocation handle", handle);
    return CUDA_SUCCESS;
}

static CUresult check_whole_mappings(CUdeviceptr start, size_t size) {
    REQUIRE_VALUE(size, "the size is 0");
    for (size_t done = 0; done < size;) {
        struct region *region = sim_region_at(start + done);
        REQUIRE_VALUE(region && region->type == REGION_MAPPED, "%#llx is not mapped", start + done);
        REQUIRE_VALUE(region->span.start == start + done && region->span.size <= size - done,
                      "%zu bytes at %#llx cover only part of a mapping", size, start);
        done += region->span.size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER(cuMemGetAllocationGranularity);
    if (!sim_options.vmm) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE_VALUE(option <= 1, "the option must be MINIMUM or RECOMMENDED");
    TRY(check_properties(properties));
    *granularity = PAGE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER(cuMemAddressReserve);
    TRY(check_allowed());
    size_t host_page = (size_t)sysconf(_SC_PAGESIZE);
    REQUIRE_VALUE(size && size % host_page == 0 && hint % host_page == 0,
                  "the size and the hint must be multiples of the host's page");
    REQUIRE_VALUE((alignment & (alignment - 1)) == 0, "the alignment %zu is not a power of two", alignment);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    if (sim_options.max_reservation && size > sim_options.max_reservation) return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t cap = sim_options.address_space;
    if (cap && (size > cap || sim_stats.reserved > cap - size)) return CUDA_ERROR_OUT_OF_MEMORY;
    struct space *space = malloc(sizeof *space);
    if (!space || !sim_claim_space(space, size, alignment > PAGE ? alignment : PAGE, hint)) {
        free(space);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    space->reservation = true;
    sim_stats.reserved += size;
    sim_stats.reservations++;
    sim_spend(COST_RESERVE);
    *start = space->span.start;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    ENTER(cuMemAddressFree);
    TRY(sim_check_unsafe());
    struct space *space = sim_space_at(start);
    REQUIRE_VALUE(space && space->reservation && space->span.start == start && space->span.size == size,
                  "%zu bytes at %#llx are not exactly one reservation", size, start);
    REQUIRE_VALUE(!sim_region_in(start, size), "the reservation at %#llx still has mappings", start);
    sim_release_space(space);
    free(space);
    sim_stats.reserved -= size;
    sim_stats.reservations--;
    sim_spend(COST_ADDRESS_FREE);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    ENTER(cuMemCreate);
    TRY(check_allowed());
    TRY(check_properties(properties));
    REQUIRE_VALUE(size && size % PAGE == 0, "the size %zu is not a multiple of the granularity", size);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    if (is_host(properties->location) && sim_options.host_chunks == CUSIM_HOST_REFUSED) return CUDA_ERROR_NOT_PERMITTED;
    struct chunk *chunk = new_chunk(properties->location, size);
    uintptr_t opened = sim_open(KIND_CHUNK, chunk);
    if (!opened) {
        if (chunk) sim_drop_chunk(chunk);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    chunk->handle = opened;
    chunk->handle_references = 1;
    chunk->properties = *properties;
    sim_stats.handles++;
    sim_pay_step(STEP_CREATE, size, chunk->on_host, 0);
    if (chunk->on_host) sim_probing_since = sim_new_id();
    *handle = opened;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(cuMemRelease);
    TRY(sim_check_unsafe());
    struct chunk *chunk;
    TRY(find_chunk(handle, &chunk));
    if (!--chunk->handle_references) {
        sim_pay_step(STEP_RELEASE, chunk->size, chunk->on_host, 0);
        sim_stats.handles--;
    }
    sim_drop_chunk(chunk);
    return CUDA_SUCCESS;
}

/* Libraries ask this of any pointer to learn what it is, so a failure is no violation. */
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(cuMemRetainAllocationHandle);
    const struct region *region = sim_region_at((uintptr_t)address);
    if (!region || region->type != REGION_MAPPED) return CUDA_ERROR_INVALID_VALUE;
    struct chunk *chunk = region->chunk;
    if (!chunk->handle_references++) sim_stats.handles++;
    chunk->references++;
    *handle = chunk->handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle) {
    ENTER(cuMemGetAllocationPropertiesFromHandle);
    struct chunk *chunk;
    TRY(find_chunk(handle, &chunk));
    *properties = chunk->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER(cuMemMap);
    TRY(sim_check_unsafe());
    struct chunk *chunk;
    TRY(find_chunk(handle, &chunk));
    REQUIRE_VALUE(offset == 0 && flags == 0, "the offset and flags must be 0");
    REQUIRE_VALUE(start % PAGE == 0, "%#llx is not a multiple of the granularity", start);
    REQUIRE_VALUE(size == chunk->size, "the size %zu is not the whole handle's", size);
    struct space *space = sim_space_at(start);
    REQUIRE_VALUE(space && space->reservation && size <= span_end(&space->span) - start,
                  "%zu bytes at %#llx are not within one reservation", size, start);
    REQUIRE_VALUE(!sim_region_in(start, size), "%zu bytes at %#llx are already mapped", size, start);
    if (sim_options.not_ready && !sim_is_idle(device_behind(chunk))) return CUDA_ERROR_NOT_READY;
    if (!sim_new_region(REGION_MAPPED, start, size, chunk->device, chunk)) return CUDA_ERROR_OUT_OF_MEMORY;
    sim_pay_step(STEP_MAP, size, chunk->on_host, 0);
    return CUDA_SUCCESS;
}

static bool is_busy_at(CUdeviceptr address) {
    const struct region *region = sim_region_at(address);
    return region && region->chunk && !sim_is_idle(device_behind(region->chunk));
}

/* What a blocking driver does first. It may drop the lock. */
static void drain_if_blocking(CUdeviceptr address) {
    if (sim_options.costs != CUSIM_BLOCKING || !is_busy_at(address)) return;
    sim_stats.waits++;
    sim_finish_device(device_behind(sim_region_at(address)->chunk));
}

/* Only a blocking driver waits. Otherwise, work still queued on the range is reported when it runs. */
CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    ENTER(cuMemUnmap);
    TRY(sim_check_unsafe());
    drain_if_blocking(start);
    TRY(check_whole_mappings(start, size));
    for (uint64_t at = start; at < start + size;) {
        struct region *region = sim_region_at(at);
        at = span_end(&region->span);
        sim_pay_step(STEP_UNMAP, region->span.size, region->chunk->on_host, __builtin_popcount(sim_peers_of(region)));
        page_tables -= region->has_page_tables;
        sim_history_see_unmap(region);
        sim_drop_region(region);
    }
    return CUDA_SUCCESS;
}

static bool is_for_peer(const struct region *region, const CUmemAccessDesc *grant) {
    return !region->chunk->on_host && grant->location.id != region->device;
}

static CUresult check_grant(const struct region *region, const CUmemAccessDesc *grant) {
    TRY(check_location(grant->location));
    REQUIRE_VALUE(grant->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE || grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
                      grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                  "%u is not an access mode", grant->flags);
    REQUIRE_VALUE(region->chunk->on_host || !is_host(grant->location), "the CPU cannot be given a device's memory");
    if (is_for_peer(region, grant) && !sim_can_be_peers(region->device, grant->location.id))
        return CUDA_ERROR_INVALID_DEVICE;
    return region->chunk->properties.allocFlags.gpuDirectRDMACapable && sim_options.rdma_fails ? CUDA_ERROR_UNKNOWN
                                                                                               : CUDA_SUCCESS;
}

static unsigned bit_of(CUmemLocation location) { return is_host(location) ? CPU_BIT : 1u << location.id; }

static CUresult apply_grant(struct region *region, const CUmemAccessDesc *grant) {
    unsigned bit = bit_of(grant->location);
    bool could_read = region->readers & bit, can_read = grant->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (is_for_peer(region, grant) && can_read && !could_read) TRY(sim_link_peer(region->device, grant->location.id));
    if (is_for_peer(region, grant) && could_read && !can_read) sim_unlink_peers(region->device, bit);
    region->readers = (region->readers & ~bit) | (can_read ? bit : 0);
    region->writers = (region->writers & ~bit) | (grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0);
    sim_hide(&region->span);
    return CUDA_SUCCESS;
}

/* The driver writes a mapping's page tables when access is first set, so that is the call that runs out. */
static CUresult make_page_tables(CUdeviceptr start, size_t size) {
    for (uint64_t at = start; at < start + size;) {
        struct region *region = sim_region_at(at);
        at = span_end(&region->span);
        if (region->has_page_tables) continue;
        if (sim_options.max_mappings && page_tables >= sim_options.max_mappings) return CUDA_ERROR_OUT_OF_MEMORY;
        region->has_page_tables = true;
        page_tables++;
    }
    return CUDA_SUCCESS;
}

static bool answers_not_ready(CUdeviceptr address) {
    if (sim_options.not_ready) return is_busy_at(address);
    return sim_options.costs == CUSIM_BLOCKING && is_busy_at(address) && sim_not_ready_is_due();
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *grants, size_t count) {
    ENTER(cuMemSetAccess);
    TRY(sim_check_unsafe());
    REQUIRE_VALUE(grants && count, "no access is described");
    if (answers_not_ready(start)) return CUDA_ERROR_NOT_READY;
    drain_if_blocking(start);
    TRY(check_whole_mappings(start, size));
    struct region *region;
    for (uint64_t at = start; at < start + size; at = span_end(&region->span)) {
        region = sim_region_at(at);
        int peers = 0;
        for (size_t i = 0; i < count; i++) {
            TRY(check_grant(region, &grants[i]));
            peers += is_for_peer(region, &grants[i]);
        }
        sim_pay_step(STEP_SET_ACCESS, region->span.size, region->chunk->on_host, peers);
    }
    TRY(make_page_tables(start, size));
    /* Grant by grant, so that one peer too many leaves the earlier ones in force. */
    for (size_t i = 0; i < count; i++) {
        for (uint64_t at = start; at < start + size; at = span_end(&region->span)) {
            region = sim_region_at(at);
            TRY(apply_grant(region, &grants[i]));
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address) {
    ENTER(cuMemGetAccess);
    TRY(check_location(*location));
    const struct region *region = sim_region_at(address);
    if (!region || region->type != REGION_MAPPED) return CUDA_ERROR_INVALID_VALUE;
    *flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (region->readers & bit_of(*location)) *flags = CU_MEM_ACCESS_FLAGS_PROT_READ;
    if (region->writers & bit_of(*location)) *flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}
