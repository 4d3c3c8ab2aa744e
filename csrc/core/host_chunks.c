#include "host_chunks.h"

#include "../platform/devices.h"

#include <string.h>

enum { PROBE_BYTES = 4096, REASON_BYTES = 256 };

/* Copies in, within and out, each by the call that CuPy's explicit kinds lead to. */
static cp_status check_copies(uint64_t first, uint64_t second) {
    unsigned char written[PROBE_BYTES], read[2][PROBE_BYTES] = {0};
    for (int i = 0; i < PROBE_BYTES; i++) written[i] = (unsigned char)(1 + (first + (uint64_t)i) % 251);
    CP_TRY(CU(MemcpyHtoD, first, written, PROBE_BYTES));
    CP_TRY(CU(MemcpyDtoD, second, first, PROBE_BYTES));
    CP_TRY(CU(MemcpyDtoH, read[0], first, PROBE_BYTES));
    CP_TRY(CU(MemcpyDtoH, read[1], second, PROBE_BYTES));
    if (!memcmp(written, read[0], PROBE_BYTES) && !memcmp(written, read[1], PROBE_BYTES)) return CP_OK;
    return cp_fail(CP_UNSUPPORTED, "copies to and from it gave wrong bytes");
}

/* One page on the host, and if the device has room one beside it, for copies across the seam between them. */
static cp_status probe(cp_space *space) {
    cp_backing *backing = space->backing;
    uint64_t page = backing->page;
    int version, node;
    CP_TRY(CU(DriverGetVersion, &version));
    if (version < 12020) return cp_fail(CP_UNSUPPORTED, "it needs a driver for CUDA 12.2 or later");
    CP_TRY(CU(DeviceGetAttribute, &node, CU_ATTRIBUTE_HOST_NODE, backing->device));
    backing->host_node = CP_MAX(node, 0);
    cp_span *span;
    CP_TRY(cp_space_find_hole(space, 2 * page, &span));
    uint64_t start = span->address, seam = start + page;
    CP_TRY(cp_space_create(space, &span, start, page, CP_ON_HOST));
    CP_TRY(check_copies(start, start + PROBE_BYTES));
    space->host_support = CP_HOST_WORKS_ALONE;
    span = span->next;
    if (cp_space_create(space, &span, seam, page, span->home_zone)) return CP_OK;
    CP_TRY(check_copies(seam - PROBE_BYTES / 2, seam + PROBE_BYTES));
    CP_TRY(check_copies(start, seam - PROBE_BYTES / 2));
    space->host_support = CP_HOST_WORKS;
    return CP_OK;
}

static cp_status refuse(const char *reason) {
    return cp_fail(CP_UNSUPPORTED, "this GPU cannot use host memory in place of its own: %s", reason);
}

cp_status cp_space_test_host_chunks(cp_space *space) {
    cp_backing *backing = space->backing;
    if (backing->kind != CP_VMM) return refuse("only the vmm backend can");
    if (space->host_support == CP_HOST_REFUSED) return refuse("copies to and from it gave wrong bytes");
    /* The seam is tested once the device has room. Until then nothing new can lie across one. */
    bool no_room = CP_MIN(cp_backing_device_free(backing), cp_space_room(space)) < backing->page;
    if (space->host_support == CP_HOST_WORKS || (space->host_support == CP_HOST_WORKS_ALONE && no_room)) return CP_OK;
    cp_captures_hold();
    bool capturing = cp_check_no_capture() != CP_OK;
    cp_status status = capturing ? CP_OK : probe(space);
    char reason[REASON_BYTES] = {0}; /* the next call may replace the message */
    strncpy(reason, cp_error(), sizeof reason - 1);
    if (status) cp_wait_for(cp_bit(backing->device)); /* a copy may still be running on the idle pages */
    cp_captures_let_go();
    if (capturing && space->host_support == CP_HOST_UNTESTED) return refuse("it cannot be tested during a capture");
    if (status == CP_UNSUPPORTED && backing->host_held) space->host_support = CP_HOST_REFUSED;
    return !status || status == CP_NO_HOST_MEMORY ? status : refuse(reason);
}
