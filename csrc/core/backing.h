/* Where bytes come from. A backing keeps the chunks that a pool holds, and knows nothing of the blocks in them.
 *
 * A plain chunk is one allocation at an address of the driver's choosing. A virtual chunk is a handle, mapped where
 * the pool asks. Moving one maps it a second time, and the first mapping is undone later, because queued work may
 * still use it. */
#pragma once
#include "../platform/driver.h"
#include "span.h"

typedef struct cp_chunk {
    cp_span extent;  /* its address and size, and its place in the tree */
    uint64_t handle; /* 0 if the chunk cannot move */
    uint64_t base;   /* of a plain chunk: what the driver returned, before alignment; 0 if virtual */
    bool on_host;
    struct cp_chunk *next; /* these two are the caller's, while it prepares a swap */
    cp_span *span;
} cp_chunk;

/* A mapping to undo, a handle to release, or both. */
typedef struct cp_deferred {
    uint64_t address, size, handle; /* the address is 0 if nothing is mapped */
    bool owns_handle, on_host;
    cp_span *stale; /* the caller's record of the addresses */
    struct cp_deferred *next;
} cp_deferred;

/* held + host_held == the sizes of all chunks + the sizes of the deferred entries that own a handle */
typedef struct {
    cp_backend kind; /* never CP_AUTO */
    int device, host_node;
    bool may_fall_back, proven;
    bool lost; /* the context was reset, which took the plain chunks and left the virtual ones */
    uint64_t page, total, held, host_held, reserved;
    uint64_t mappings, nanoseconds; /* the calls that mapped or allocated, and the time in all memory calls */
    uint64_t peers, refused_peers;  /* the devices that get access to each mapping, and those that were refused it */
    cu_properties properties;
    cp_span *chunks; /* a tree, by address */
    size_t chunk_count;
    cp_deferred *deferred_unmaps, *last_deferred, *spare; /* the oldest first */
    size_t deferred_count;
} cp_backing;

static inline bool cp_is_host(cp_backend kind) { return kind == CP_PINNED || kind == CP_PAGEABLE; }

cp_status cp_backing_open(cp_backing *backing, cp_backend kind, int device);
void cp_backing_destroy(cp_backing *backing);
/* After a virtual memory call failed: whether another way is left to try. Only until the first mapping works. */
bool cp_backing_fall_back(cp_backing *backing);
/* The device's free bytes; UINT64_MAX if that is unknown, or no bound on this backing. */
uint64_t cp_backing_device_free(cp_backing *backing);

/* The first chunk that starts at or after `address`, or NULL. */
static inline cp_chunk *cp_chunk_from(const cp_backing *backing, uint64_t address) {
    return (cp_chunk *)cp_tree_find(backing->chunks, CP_BY_ADDRESS, 0, address, false);
}
/* The chunk that contains `address`, or NULL. */
static inline cp_chunk *cp_chunk_at(const cp_backing *backing, uint64_t address) {
    cp_span *extent = cp_tree_find(backing->chunks, CP_BY_ADDRESS, 0, address + 1, true);
    return extent && address < cp_end(extent) ? (cp_chunk *)extent : NULL;
}
#define CP_FOR_EACH_CHUNK(chunk, backing)                                                                              \
    for (cp_chunk *chunk = cp_chunk_from(backing, 0); chunk; chunk = cp_chunk_from(backing, cp_end(&chunk->extent)))

cp_status cp_backing_allocate(cp_backing *backing, uint64_t size, uint64_t *address);

/* Reserves `wish` bytes of addresses, or fewer if the system is short of them, but at least `least`. */
cp_status cp_backing_reserve(cp_backing *backing, uint64_t least, uint64_t wish, uint64_t *address, uint64_t *size);
cp_status cp_backing_unreserve(cp_backing *backing, uint64_t address, uint64_t size);

/* These two leave at most one deferred entry each, which is then `last_deferred`. If it has an address, the caller
 * must set its `stale`. That is the chunk's old place after a move, and the new place after some failures. */
cp_status cp_backing_create(cp_backing *backing, uint64_t address, uint64_t size, bool on_host);
cp_status cp_backing_move(cp_backing *backing, cp_chunk *chunk, uint64_t address);

/* The rest may only follow a wait for the GPU. */

/* Puts the listed chunks in place of `old`, each `offset` bytes from where it is now, and defers the release of `old`
 * and then the unmapping of each one's former place. After a failure, all is as it was. */
cp_status cp_backing_swap(cp_backing *backing, cp_chunk *old, cp_chunk *pieces, uint64_t offset);
cp_status cp_backing_release(cp_backing *backing, cp_chunk *chunk);
/* Carries out the entry after `previous`, or the first if that is NULL, and gives its `stale`. */
cp_status cp_backing_undo(cp_backing *backing, cp_deferred *previous, cp_span **stale);
