#include "host_chunks.h"

#include <string.h>

enum { PROBE_BYTES = 4096, FIRST_DRIVER = 12020 };

/* The driver takes a chunk from the named node alone, and would squeeze that node hard before it refused. */
cp_status cp_host_chunk_create(const cp_host_chunks *host, cp_backing *backing, uint64_t size, cp_chunk **chunk) {
    cp_status status = cp_fail(CP_NO_MEMORY, "the host, or its container, has too little free memory");
    if (size > cp_host_memory_left(backing->host_held)) return status;
    for (int step = 0; step < CP_MAX_NODES && status == CP_NO_MEMORY; step++) {
        int node = (host->nearest_node + step) % CP_MAX_NODES;
        if (size <= cp_node_memory_left(node, step ? 0 : UINT64_MAX))
            status = cp_backing_create(backing, size, node, chunk);
    }
    return status;
}

/* The test */

/* Copies in, within and out, each by the call that CuPy's explicit kinds lead to. */
static cp_status check_copies(uint64_t first, uint64_t second, const unsigned char *kept, uintptr_t stream) {
    unsigned char written[PROBE_BYTES], read[2][PROBE_BYTES] = {0};
    for (int i = 0; i < PROBE_BYTES; i++) written[i] = (unsigned char)(1 + (first + (uint64_t)i) % 251);
    if (kept) memcpy(written + PROBE_BYTES / 2, kept, PROBE_BYTES / 2);
    CP_TRY(CU(MemcpyHtoDAsync, first, written, PROBE_BYTES, stream));
    CP_TRY(CU(MemcpyDtoDAsync, second, first, PROBE_BYTES, stream));
    CP_TRY(CU(MemcpyDtoHAsync, read[0], first, PROBE_BYTES, stream));
    CP_TRY(CU(MemcpyDtoHAsync, read[1], second, PROBE_BYTES, stream));
    CP_TRY(CU(StreamSynchronize, stream));
    if (!memcmp(written, read[0], PROBE_BYTES) && !memcmp(written, read[1], PROBE_BYTES)) return CP_OK;
    return cp_fail(CP_UNSUPPORTED, "copies to and from it gave wrong bytes");
}

/* The seam is where the host's page ends and the device's begins. If that has data, the copies write the bytes that
 * are `kept` there, so that a call that fails loses nothing. */
static cp_status check_seam(uint64_t start, uint64_t seam, const unsigned char *kept, uintptr_t stream) {
    uint64_t across = seam - PROBE_BYTES / 2;
    CP_TRY(check_copies(start, start + PROBE_BYTES, NULL, stream));
    CP_TRY(check_copies(across, start, kept, stream));
    return check_copies(start, across, kept, stream);
}

/* It has a stream of its own, so it waits for no other work and spoils no capture. */
static cp_status probe(uint64_t start, uint64_t seam, bool has_data) {
    unsigned char saved[PROBE_BYTES];
    uintptr_t stream;
    CP_TRY(CU(StreamCreate, &stream, CU_STREAM_NO_IMPLICIT_WAITS));
    cp_status status = CU(MemcpyDtoHAsync, saved, seam, PROBE_BYTES, stream);
    if (!status) {
        status = check_seam(start, seam, has_data ? saved : NULL, stream);
        if (cp_cu.MemcpyHtoDAsync(seam, saved, PROBE_BYTES, stream))
            cp_cu.MemcpyHtoDAsync(seam, saved, PROBE_BYTES, stream);
    }
    /* The pages are unmapped next. A copy to pageable memory waits too. */
    if (cp_cu.StreamSynchronize(stream)) cp_cu.MemcpyDtoHAsync(saved, seam, 1, stream);
    if (cp_cu.StreamDestroy(stream)) cp_cu.StreamDestroy(stream);
    return status;
}

static cp_status probe_in_lane(cp_space *space, cp_chunk *on_host, cp_chunk *on_device) {
    cp_lane *lane;
    CP_TRY(cp_lane_open(&space->lanes, on_host->size + on_device->size, 0, &lane));
    cp_status status = cp_lane_append(&space->lanes, lane, on_host);
    if (!status) status = cp_lane_append(&space->lanes, lane, on_device);
    if (!status) status = probe(lane->address, lane->address + on_host->size, on_device->address != 0);
    cp_lane_clear(&space->lanes, lane);
    return status;
}

static cp_status probe_beside(cp_host_chunks *host, cp_space *space, cp_chunk *on_device) {
    cp_chunk *on_host;
    cp_status status = cp_host_chunk_create(host, &space->backing, space->backing.page, &on_host);
    if (status) return status == CP_DRIVER_ERROR ? CP_UNSUPPORTED : status;
    status = probe_in_lane(space, on_host, on_device);
    cp_backing_discard(&space->backing, on_host);
    return status;
}

static cp_status test(cp_host_chunks *host, cp_space *space, bool may_borrow) {
    cp_backing *backing = &space->backing;
    int version, node;
    if (backing->kind != CP_VMM) return cp_fail(CP_UNSUPPORTED, "only the vmm backend can");
    CP_TRY(CU(DriverGetVersion, &version));
    if (version < FIRST_DRIVER) return cp_fail(CP_UNSUPPORTED, "it needs a driver for CUDA 12.2 or later");
    CP_TRY(CU(DeviceGetAttribute, &node, CU_ATTRIBUTE_HOST_NODE, backing->device));
    host->nearest_node = CP_MAX(node, 0);
    cp_chunk *page;
    if (cp_backing_create(backing, backing->page, CP_ON_DEVICE, &page) == CP_OK) {
        cp_status status = probe_beside(host, space, page);
        cp_backing_discard(backing, page);
        return status;
    }
    CP_FOR_EACH_CHUNK (chunk, backing)
        if (may_borrow && chunk->handle) return probe_beside(host, space, chunk);
    return cp_fail(CP_NO_MEMORY, "it has not been tested yet, and the test needs 2 MiB free on the GPU");
}

cp_status cp_host_chunks_test(cp_host_chunks *host, cp_space *space, bool may_borrow) {
    if (host->verdict == CP_HOST_UNTESTED) {
        uint64_t peak_held = space->backing.peak_held;
        cp_status status = test(host, space, may_borrow);
        cp_save_error(host->reason);
        cp_lanes_sweep(&space->lanes);
        space->backing.peak_held = CP_MAX(peak_held, space->backing.held);
        /* A shortage or a failed call says nothing of the next try. */
        if (status == CP_OK) host->verdict = CP_HOST_WORKS;
        if (status == CP_UNSUPPORTED) host->verdict = CP_HOST_REFUSED;
    }
    if (host->verdict == CP_HOST_WORKS) return CP_OK;
    return cp_fail(CP_UNSUPPORTED, "this GPU cannot use host memory in place of its own: %s", host->reason);
}
