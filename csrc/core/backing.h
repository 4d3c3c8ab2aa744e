/* Where bytes come from. A backing keeps the chunks that a pool holds, and knows nothing of the blocks in them.
 *
 * A plain chunk is one allocation, at an address of the driver's choosing. A virtual chunk is a handle, which is mapped
 * at its home address and at any number of aliases.
 *
 * The records say what should be so. When the driver refuses to follow, the calls are owed: cp_backing_flush
 * makes those that take something away, and cp_backing_repair those that put a mapping back. */
#pragma once
#include "../platform/driver.h"
#include "../platform/tree.h"
#include "api.h"

enum { CP_ON_DEVICE = -1 };

typedef struct cp_mapping {
    uint64_t address;
    struct cp_chunk *chunk;
    enum { CP_NOT_MAPPED, CP_NO_ACCESS, CP_USABLE } state;
    struct cp_mapping *next; /* of the same chunk, or among the discarded */
    /* For an alias; see lanes.h. */
    struct cp_lane *lane;
    struct cp_mapping *previous_in_lane, *next_in_lane;
    uint64_t serial;
} cp_mapping;

typedef struct cp_chunk {
    cp_node by_address;
    uint64_t address, size; /* the address is its home, or 0 if it has none yet */
    uint64_t handle;        /* of a virtual chunk */
    uint64_t base;          /* of a plain chunk: what the driver returned, before alignment */
    int node;               /* the NUMA node that it is on, or CP_ON_DEVICE */
    cp_mapping *mappings;
    struct cp_chunk *next; /* among the discarded, or in a list of the caller's */
} cp_chunk;

/* held + host_held == the sizes of the chunks that have been made and not yet released */
typedef struct {
    cp_backend kind; /* never CP_AUTO */
    int device;
    bool may_fall_back, proven;
    bool lost;         /* the context was reset, which took the plain chunks and left the virtual ones */
    bool needs_repair; /* some chunk has a mapping that is not usable */
    uint64_t page, total, held, host_held, peak_held;
    uint64_t mappings, nanoseconds; /* the calls that mapped or allocated, and the time in all memory calls */
    uint64_t typical_microseconds;  /* what those calls usually cost, which is the same on every run */
    uint64_t peers, refused_peers;  /* the devices that get access to each mapping, and those that were refused it */
    cu_properties properties;
    cp_node *chunks; /* those that have a home */
    cp_mapping *discarded_mappings;
    cp_chunk *discarded_chunks;
} cp_backing;

/* Microseconds for a virtual chunk of any size, as others have measured on ordinary GPUs. */
enum { CP_CREATE_COST = 70, CP_MAP_COST = 67, CP_UNMAP_COST = 38, CP_RELEASE_COST = 30 };
enum { CP_MALLOC_AND_FREE_COST = CP_CREATE_COST + CP_MAP_COST + CP_UNMAP_COST + CP_RELEASE_COST };

static inline bool cp_is_host(cp_backend kind) { return kind == CP_PINNED || kind == CP_PAGEABLE; }
static inline bool cp_is_on_host(const cp_chunk *chunk) { return chunk->node != CP_ON_DEVICE; }
static inline uint64_t cp_chunk_end(const cp_chunk *chunk) { return chunk->address + chunk->size; }

/* The first chunk whose home starts at or after `address`, or NULL. */
static inline cp_chunk *cp_chunk_from(const cp_backing *backing, uint64_t address) {
    return CP_RECORD(cp_tree_from(backing->chunks, address, 0), cp_chunk, by_address);
}
/* The chunk whose home contains `address`, or NULL. */
static inline cp_chunk *cp_chunk_at(const cp_backing *backing, uint64_t address) {
    cp_chunk *chunk = CP_RECORD(cp_tree_before(backing->chunks, address + 1, 0), cp_chunk, by_address);
    return chunk && address < cp_chunk_end(chunk) ? chunk : NULL;
}
#define CP_FOR_EACH_CHUNK(chunk, backing)                                                                              \
    for (cp_chunk *chunk = cp_chunk_from(backing, 0); chunk; chunk = cp_chunk_from(backing, cp_chunk_end(chunk)))

cp_status cp_backing_open(cp_backing *backing, cp_backend kind, int device);
void cp_backing_destroy(cp_backing *backing);
/* After a virtual memory call failed: whether another way is left to try. Only until the first mapping works. */
bool cp_backing_fall_back(cp_backing *backing);

/* The rest need the device's context. */

/* The device's free bytes; UINT64_MAX if that is unknown, or no bound on this backing. */
uint64_t cp_backing_device_free(cp_backing *backing);

/* Reserves `wish` bytes of addresses, or fewer if the system is short of them, but at least `least`. */
cp_status cp_backing_reserve(cp_backing *backing, uint64_t least, uint64_t wish, uint64_t *address, uint64_t *size);
cp_status cp_backing_unreserve(cp_backing *backing, uint64_t address, uint64_t size);

/* Makes a plain chunk. */
cp_status cp_backing_allocate(cp_backing *backing, uint64_t size, cp_chunk **chunk);
/* Makes a virtual chunk with no home. */
cp_status cp_backing_create(cp_backing *backing, uint64_t size, int node, cp_chunk **chunk);
/* Makes one, and releases it again. */
cp_status cp_backing_try(cp_backing *backing, uint64_t size);
void cp_backing_set_home(cp_backing *backing, cp_chunk *chunk, uint64_t address);

/* Adds a usable mapping. */
cp_status cp_backing_map(cp_backing *backing, cp_chunk *chunk, uint64_t address, cp_mapping **mapping);
/* Adds only the record, which is the caller's to supply, and owes the calls. */
void cp_backing_owe(cp_backing *backing, cp_chunk *chunk, uint64_t address, cp_mapping *mapping);
/* Undoes the chunk's mappings and keeps their records, so that they are owed. */
cp_status cp_backing_unmap(cp_backing *backing, cp_chunk *chunk);
cp_status cp_backing_repair(cp_backing *backing);

/* No queued work may use what is discarded. A chunk takes its mappings with it. */
void cp_backing_discard_mapping(cp_backing *backing, cp_mapping *mapping);
void cp_backing_discard(cp_backing *backing, cp_chunk *chunk);
/* Until this has worked, the discarded addresses are still in use, so no new mapping is made. */
cp_status cp_backing_flush(cp_backing *backing);
