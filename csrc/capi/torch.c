/* PyTorch's pluggable allocator. It never checks for NULL, so a failure has to be thrown. */
#include "../../cupool/include/cupool.h"
#include "allocations.h"
#include "throw.h"

static void check(cp_status status) {
    if (status) cp_throw(cp_error(), status == CP_NO_MEMORY);
}

void *cupool_torch_alloc(size_t size, int device, void *stream) {
    uint64_t address = 0;
    if (size) check(cp_capi_allocate(size, (cp_named_stream){(uintptr_t)stream, device}, &address));
    return (void *)(uintptr_t)address;
}

/* The stream is the one saved at the allocation. PyTorch lets an external stream be destroyed before its tensors. */
void cupool_torch_free(void *pointer, size_t size, int device, void *stream) {
    (void)size, (void)device, (void)stream;
    if (pointer) cp_capi_free((uintptr_t)pointer, NULL);
}

/* A tensor may wrap memory from anywhere, and PyTorch's own allocator ignores those too. */
static void record(void *pointer, cp_named_stream stream) {
    cp_status status = cp_capi_record((uintptr_t)pointer, stream);
    if (status != CP_BAD_POINTER) check(status);
}

/* PyTorch does not say which device the stream is on, and every device's default stream has the same handle. */
void cupool_torch_record_stream(void *pointer, void *stream) {
    if (!pointer) return;
    uintptr_t handle = (uintptr_t)stream;
    int device = cp_trusted_device(handle);
    uint64_t devices = 0;
    if (device >= 0)
        record(pointer, (cp_named_stream){handle, device});
    else if (cp_find_active_devices(&devices) || (handle > CU_STREAM_PER_THREAD_HANDLE && (devices & (devices - 1))))
        record(pointer, CP_ANY_STREAM);
    else
        for (; devices; devices &= devices - 1) record(pointer, (cp_named_stream){handle, __builtin_ctzll(devices)});
}

void cupool_torch_reset(void) {
    for (int device = 0; device < cp_device_count(); device++) check(cp_sources_trim(device, NULL));
}
