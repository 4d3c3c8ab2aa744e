/* Virtual memory management: reservations, handles, mappings and access rights. */
#include "memory.h"
#include "work.h"

#include <unistd.h>

static CUresult check_allowed(void) { return sim_options.vmm ? sim_check_unsafe() : CUDA_ERROR_NOT_SUPPORTED; }

static CUresult check_location(CUmemLocation location) {
    REQUIRE_VALUE(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location is not a device");
    return sim_check_device(location.id);
}

static CUresult check_properties(const CUmemAllocationProp *properties) {
    REQUIRE_VALUE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
                  "the allocation type must be PINNED");
    return check_location(properties->location);
}

static CUresult find_chunk(CUmemGenericAllocationHandle handle, struct chunk **chunk) {
    *chunk = sim_object(KIND_CHUNK, handle);
    REQUIRE_VALUE(*chunk, "%#llx is not a live allocation handle", handle);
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
    struct space *space = malloc(sizeof *space);
    if (!space || !sim_claim_space(space, size, alignment > PAGE ? alignment : PAGE, hint)) {
        free(space);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    space->reservation = true;
    sim_stats.reserved += size;
    sim_stats.reservations++;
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
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    ENTER(cuMemCreate);
    TRY(check_allowed());
    TRY(check_properties(properties));
    REQUIRE_VALUE(size && size % PAGE == 0, "the size %zu is not a multiple of the granularity", size);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    struct chunk *chunk = sim_new_chunk(properties->location.id, size);
    uintptr_t opened = sim_open(KIND_CHUNK, chunk);
    if (!opened) {
        if (chunk) sim_drop_chunk(chunk);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    chunk->rdma = properties->allocFlags.gpuDirectRDMACapable;
    *handle = opened;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(cuMemRelease);
    TRY(sim_check_unsafe());
    struct chunk *chunk;
    TRY(find_chunk(handle, &chunk));
    sim_close(KIND_CHUNK, handle);
    sim_drop_chunk(chunk);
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
    return sim_new_region(REGION_MAPPED, start, size, chunk->device, chunk) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Does not wait: work still queued on the range is reported when it runs. */
CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    ENTER(cuMemUnmap);
    TRY(sim_check_unsafe());
    TRY(check_whole_mappings(start, size));
    for (struct region *region; (region = sim_region_in(start, size));) sim_drop_region(region);
    return CUDA_SUCCESS;
}

static CUresult check_grant(const struct region *region, const CUmemAccessDesc *grant) {
    TRY(check_location(grant->location));
    REQUIRE_VALUE(grant->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE || grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
                      grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                  "%u is not an access mode", grant->flags);
    if (grant->location.id != region->device && !sim_options.peers) return CUDA_ERROR_INVALID_DEVICE;
    return region->chunk->rdma && sim_options.rdma_fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

static void apply_grant(struct region *region, const CUmemAccessDesc *grant) {
    unsigned bit = 1u << grant->location.id;
    region->readers = (region->readers & ~bit) | (grant->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE ? bit : 0);
    region->writers = (region->writers & ~bit) | (grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0);
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *grants, size_t count) {
    ENTER(cuMemSetAccess);
    TRY(sim_check_unsafe());
    REQUIRE_VALUE(grants && count, "no access is described");
    TRY(check_whole_mappings(start, size));
    struct region *region;
    for (uint64_t at = start; at < start + size; at = span_end(&region->span)) {
        region = sim_region_at(at);
        for (size_t i = 0; i < count; i++) TRY(check_grant(region, &grants[i]));
    }
    for (uint64_t at = start; at < start + size; at = span_end(&region->span)) {
        region = sim_region_at(at);
        for (size_t i = 0; i < count; i++) apply_grant(region, &grants[i]);
    }
    return CUDA_SUCCESS;
}
