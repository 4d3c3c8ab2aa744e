/* Where bytes come from. A backing keeps the chunks that a pool holds, and knows nothing of the blocks in them.
 *
 * A plain chunk is one allocation at an address of the driver's choosing. A virtual chunk is a handle, mapped where
 * the pool asks. Moving one maps it again; the old mapping becomes debris, since queued work may still use it. */
#ifndef CUPOOL_BACKING_H
#define CUPOOL_BACKING_H
#include "driver.h"

typedef struct {
    uint64_t address, size;
    uint64_t handle; /* 0 if the chunk cannot move */
    uint64_t base;   /* of a plain chunk: what the driver returned, before alignment; 0 if virtual */
} cp_chunk;

typedef struct {
    cp_chunk *items;
    size_t count, room;
} cp_chunks;

/* held == the sizes of all chunks + the sizes of the debris that owns a handle */
typedef struct {
    cp_backend kind; /* never CP_AUTO */
    bool may_fall_back, proven;
    bool lost; /* the context was reset, which took the plain chunks and left the virtual ones */
    uint64_t granule, total, held, mappings;
    cu_properties properties;
    cu_access access[CP_MAX_DEVICES]; /* the device itself, then its peers */
    size_t devices;
    cp_chunks chunks; /* by address */
    cp_chunks debris; /* mappings to undo (address) and handles to release (handle), once the GPU is quiet */
} cp_backing;

static inline bool cp_is_host(cp_backend kind) { return kind == CP_PINNED || kind == CP_PAGEABLE; }

cp_status cp_backing_open(cp_backing *backing, cp_backend kind, int device);
void cp_backing_destroy(cp_backing *backing);
/* After a virtual memory call failed: whether another way is left to try. Only until the first mapping works. */
bool cp_backing_fall_back(cp_backing *backing);

/* The index of the first chunk that starts at or after `address`. */
size_t cp_backing_find(const cp_backing *backing, uint64_t address);

cp_status cp_backing_allocate(cp_backing *backing, uint64_t size, uint64_t *address);

/* Reserves a generous range of addresses: at least `least` bytes. */
cp_status cp_backing_reserve(cp_backing *backing, uint64_t least, uint64_t *address, uint64_t *size);
cp_status cp_backing_unreserve(uint64_t address, uint64_t size);
/* Maps a new chunk at `address`, or the one now at `from`. On failure, `*spoiled` tells whether the addresses became
 * debris. */
cp_status cp_backing_map(cp_backing *backing, uint64_t address, uint64_t size, uint64_t from, bool *spoiled);

/* These two may only follow a wait for the GPU. */
cp_status cp_backing_release(cp_backing *backing, size_t index);
cp_status cp_backing_clear_debris(cp_backing *backing);

#endif
