/* Serves the installed pool's blocks by address, to callers that hold no Python object.
 *
 * A table of the allocations tells a live address from a foreign or freed one. Each allocation and each running call
 * holds the source that it draws on, so a pool stays open under them whatever is installed meanwhile. */
#pragma once
#include "source.h"

/* The work may be on any stream of any device. */
#define CP_ANY_STREAM ((cp_named_stream){0, -1})

/* The device of a stream that is never destroyed, or -1 for any other. */
int cp_trusted_device(uintptr_t stream);

cp_status cp_capi_allocate(uint64_t size, cp_named_stream stream, uint64_t *address);
/* If `stream` is NULL, it is the one that the block was allocated on, which may have been destroyed since. */
cp_status cp_capi_free(uint64_t address, const cp_named_stream *stream);
/* The stream must exist until the block is freed. The address may be anywhere in any block of the current source. */
cp_status cp_capi_record(uint64_t address, cp_named_stream stream);
cp_status cp_capi_counters(int device, cp_counters *counters);
