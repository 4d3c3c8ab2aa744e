/* The functions of cupool.h that return a status. */
#include "../../cupool/include/cupool.h"
#include "allocations.h"

static cupool_status publish(cp_status status) {
    switch (status) {
    case CP_OK: return CUPOOL_SUCCESS;
    case CP_NOT_INSTALLED: return CUPOOL_ERROR_NOT_INSTALLED;
    case CP_NO_MEMORY:
    case CP_NO_HOST_MEMORY: return CUPOOL_ERROR_OUT_OF_MEMORY;
    case CP_BAD_POINTER: return CUPOOL_ERROR_INVALID_POINTER;
    case CP_BAD_DEVICE: return CUPOOL_ERROR_INVALID_DEVICE;
    case CP_FORKED: return CUPOOL_ERROR_FORKED;
    case CP_CONTEXT_LOST: return CUPOOL_ERROR_CONTEXT_RESET;
    default: return CUPOOL_ERROR_DRIVER;
    }
}

static cp_status check_device(int device) {
    return device >= 0 && device < cp_device_count() ? CP_OK : cp_device_describe(device, &(cp_device_info){0});
}

static cp_status check_pool(int device) {
    return cp_source_is_installed() ? check_device(device) : cp_fail_not_installed();
}

int cupool_api_version(void) { return CUPOOL_API_VERSION; }

const char *cupool_last_error(void) { return cp_error(); }

cupool_status cupool_malloc(void **pointer, size_t size, int device, void *stream) {
    if (!pointer) return publish(cp_fail(CP_BAD_POINTER, "cupool_malloc was given no place for the pointer"));
    uint64_t address = 0;
    cp_status status = check_pool(device);
    if (!status) status = cp_capi_allocate(size, (cp_named_stream){(uintptr_t)stream, device}, &address);
    *pointer = (void *)(uintptr_t)address;
    return publish(status);
}

/* No block can exist before the driver has started, and a bad pointer is no reason to start it. */
static cp_status check_block(const void *pointer, int device) {
    if (!pointer) return cp_fail(CP_BAD_POINTER, "the pointer is null");
    return cp_device_count() ? check_device(device) : CP_OK;
}

cupool_status cupool_free(void *pointer, int device, void *stream) {
    cp_status status = check_block(pointer, device);
    return publish(status ? status : cp_capi_free((uintptr_t)pointer, &(cp_named_stream){(uintptr_t)stream, device}));
}

cupool_status cupool_record_stream(void *pointer, int device, void *stream) {
    cp_status status = check_block(pointer, device);
    if (!status) status = cp_capi_record((uintptr_t)pointer, (cp_named_stream){(uintptr_t)stream, device});
    return publish(status);
}

cupool_status cupool_trim(int device) {
    cp_status status = check_pool(device);
    return publish(status ? status : cp_sources_trim(device, NULL));
}

cupool_status cupool_usage(int device, size_t *live_bytes, size_t *held_bytes) {
    cp_counters counters = {0};
    cp_status status = check_pool(device);
    if (!status) status = cp_capi_counters(device, &counters);
    if (live_bytes) *live_bytes = counters.live_bytes;
    if (held_bytes) *held_bytes = counters.held_bytes;
    return publish(status);
}

cupool_status cupool_begin_capture(int device, void *stream) {
    cp_status status = check_device(device);
    if (status || (uintptr_t)stream <= CU_STREAM_LEGACY_HANDLE) return publish(status); /* CUDA's to refuse */
    return publish(cp_announce_capture((uintptr_t)stream, device, false, 0));
}

void cupool_end_capture(void *stream) {
    cp_announce_capture_end(cp_announced_stream_key((uintptr_t)stream, CP_MAX(cp_current_device(), 0)), true);
}
