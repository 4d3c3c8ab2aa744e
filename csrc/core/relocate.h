/* Moves live memory and keeps its addresses: compaction, offloading and restoring.
 *
 * All three give the pages that are in use new chunks, on the device or on the host, copy the bytes, and swap the
 * mappings. No swap is atomic, so work that is queued meanwhile faults or is lost. The public functions are in api.h.
 */
#ifndef CUPOOL_RELOCATE_H
#define CUPOOL_RELOCATE_H
#include "space.h"

/* At first use, finds out whether chunks on the host work here. CP_UNSUPPORTED if they do not. */
cp_status cp_space_test_host_chunks(cp_space *space);
/* The bytes in device chunks that are in use in part, outside the pages that are in use. */
uint64_t cp_space_compactable(const cp_space *space);

#endif
