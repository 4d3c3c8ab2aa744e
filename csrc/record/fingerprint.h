/* Tells one Python stack from another, faster than naming its lines. It uses only the stable ABI. */
#ifndef CUPOOL_RECORD_FINGERPRINT_H
#define CUPOOL_RECORD_FINGERPRINT_H
#include <stdint.h>

/* A 64-bit hash of the instruction that `innermost`, a running frame object, and each of its callers are at. It covers
 * up to `depth` frames. It is made of addresses, so it holds only while the frames' code objects live. Needs the GIL.
 * Returns 0, perhaps with a Python exception set, if it fails. */
uint64_t cp_fingerprint(void *innermost, int depth);

#endif
