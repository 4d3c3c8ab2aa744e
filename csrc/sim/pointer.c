/* Questions and hints about an address. */
#include "memory.h"
#include "work.h"

static bool is_pinned(const struct region *region) {
    return region->type == REGION_PINNED || region->type == REGION_REGISTERED;
}

static bool is_on_host(const struct region *region) {
    return region->chunk ? region->chunk->on_host : is_pinned(region);
}

#define ANSWER(type, value) return *(type *)out = (type)(value), CUDA_SUCCESS

static CUresult describe(void *out, CUpointer_attribute attribute, CUdeviceptr address, const struct region *region) {
    bool mapped = region && region->type == REGION_MAPPED;
    const struct span *range = !region ? NULL : mapped ? &sim_space_at(address)->span : &region->span;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: ANSWER(CUcontext, region ? region->context : NULL);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        ANSWER(unsigned, !region ? 0 : is_on_host(region) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: ANSWER(CUdeviceptr, region ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: ANSWER(void *, (uintptr_t)(region && region->chunk ? 0 : address));
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: ANSWER(unsigned, region && region->sync_memops);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: ANSWER(CUmemoryPool, NULL);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: ANSWER(unsigned long long, region ? region->id : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: ANSWER(unsigned, region && region->type == REGION_MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: ANSWER(int, region ? region->device : -2);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: ANSWER(unsigned, region && region->type == REGION_ALLOCATED);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: ANSWER(CUdeviceptr, range ? range->start : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: ANSWER(size_t, range ? range->size : 0);
    case CU_POINTER_ATTRIBUTE_MAPPED: ANSWER(unsigned, region != NULL);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        ANSWER(unsigned, mapped ? region->chunk->properties.allocFlags.gpuDirectRDMACapable : region && region->chunk);
    default: return sim_unsupported("this attribute of cuPointerGetAttribute");
    }
}

/* The current context's kernels reach another device's allocation only with peer access. */
static bool is_out_of_reach(const struct region *region) {
    CUcontext context = sim_top_context();
    if (!context || region->type != REGION_ALLOCATED || sim_device_of(context) == region->device) return false;
    return !(context->enabled_peers >> region->device & 1);
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(cuPointerGetAttribute);
    struct region *region = sim_region_at(address);
    if (region && attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && is_out_of_reach(region)) region = NULL;
    return region ? describe(out, attribute, address, region) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address) {
    ENTER(cuPointerGetAttributes);
    for (unsigned i = 0; i < count; i++) TRY(describe(out[i], attributes[i], address, sim_region_at(address)));
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(cuPointerSetAttribute);
    REQUIRE_VALUE(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, "only SYNC_MEMOPS can be set");
    struct region *region = sim_region_at(address);
    if (!region) return CUDA_ERROR_INVALID_VALUE;
    if (region->type == REGION_MAPPED) return CUDA_ERROR_NOT_SUPPORTED;
    region->sync_memops = *(const unsigned *)value != 0;
    return CUDA_SUCCESS;
}

/* No address belongs to one of the driver's own pools. Open MPI learns that by passing on the NULL that it was given.
 */
CUresult cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool pool, CUmemLocation *location) {
    ENTER(cuMemPoolGetAccess);
    (void)flags, (void)location;
    REQUIRE_VALUE(!pool, "%p is not a memory pool", (void *)pool);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    ENTER(cuMemGetAddressRange);
    struct region *region = sim_region_at(address);
    if (!region) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = region->span.start;
    if (size) *size = region->span.size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *pointer, void *host, unsigned flags) {
    ENTER(cuMemHostGetDevicePointer);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    struct region *region = sim_region_at((uintptr_t)host);
    if (!region || !is_pinned(region)) return CUDA_ERROR_INVALID_VALUE;
    *pointer = (uintptr_t)host;
    return CUDA_SUCCESS;
}

static CUresult check_managed(CUdeviceptr address, size_t size, CUmemLocation location) {
    struct region *region = sim_region_at(address);
    REQUIRE_VALUE(region && region->type == REGION_MANAGED && size <= span_end(&region->span) - address,
                  "%zu bytes at %#llx are not within one managed allocation", size, address);
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? sim_check_device(location.id) : CUDA_SUCCESS;
}

CUresult cuMemAdvise_v2(CUdeviceptr address, size_t size, CUmem_advise advice, CUmemLocation location) {
    ENTER(cuMemAdvise);
    REQUIRE_VALUE(advice >= 1 && advice <= 6, "%u is not an advice", advice);
    return check_managed(address, size, location);
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr address, size_t size, CUmemLocation location, unsigned flags,
                               CUstream handle) {
    ENTER(cuMemPrefetchAsync);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    TRY(check_managed(address, size, location));
    struct stream *stream;
    TRY(sim_use_stream(handle, &stream));
    return sim_submit(stream, NULL);
}
