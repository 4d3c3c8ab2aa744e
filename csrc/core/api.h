/* The pools, as Python reaches them through cffi. */
#pragma once
#include "../platform/api.h"

typedef enum { CP_AUTO, CP_VMM, CP_MALLOC, CP_MANAGED, CP_PINNED, CP_PAGEABLE } cp_backend;

typedef struct {
    cp_backend backend;
    uint64_t limit;        /* 0: none */
    double limit_fraction; /* of the device's memory; used when above 0 */
    uint64_t cache_limit;  /* UINT64_MAX: none */
    double slack, move_budget;
    uint64_t overflow;   /* the most host memory that requests may get when the device is full */
    bool always_compact; /* the user vouches that no other thread queues work while memory is short */
} cp_options;

typedef struct {
    uint64_t live_bytes, held_bytes, peak_live_bytes, peak_held_bytes, limit;
    uint64_t hits, misses, mappings, waits;
    uint64_t host_bytes;       /* in chunks that are located on the host */
    uint64_t copied_bytes;     /* by compaction, offloading and restoring */
    uint64_t overflowed_bytes; /* the parts of all blocks so far that were placed on the host */
    uint64_t refused_peers;    /* one bit for each device that the driver would not give access */
    double driver_seconds;     /* spent making, mapping and releasing memory */
    cp_backend backend;
} cp_counters;

/* What takes a walk over the whole heap to find out. */
typedef struct {
    uint64_t free_ranges, graph_bytes, available_bytes, device_free_bytes, device_total_bytes;
} cp_survey;

typedef struct {
    uint64_t address, size, stream;
    uint32_t site;
} cp_block_info;

typedef struct cp_pool cp_pool;
typedef struct cp_registry cp_registry;

cp_status cp_registry_pool(cp_registry *registry, int device, cp_pool **pool);
cp_pool *cp_registry_find(cp_registry *registry, int device);

cp_status cp_pool_counters(cp_pool *pool, cp_counters *counters);
cp_status cp_pool_survey(cp_pool *pool, cp_survey *survey);
/* Fills in at most `room` live blocks, and returns how many there are. */
size_t cp_pool_blocks(cp_pool *pool, cp_block_info *blocks, size_t room);
void cp_pool_set_limit(cp_pool *pool, uint64_t limit);
void cp_pool_reset_peak(cp_pool *pool);
/* Finds out which streams have finished, without waiting. Call it before a capture, and again after beginning one on
 * the per-thread stream. */
void cp_pool_poll(cp_pool *pool);
/* Returns idle memory to the driver; with `stream`, what other streams have cached stays. */
cp_status cp_pool_trim(cp_pool *pool, const uintptr_t *stream);
/* From now on even a hit asks whether the context was reset. For libraries that can reset it. */
void cp_pool_expect_reset(cp_pool *pool);
