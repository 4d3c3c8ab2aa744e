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
    uint64_t overflow; /* as in cp_options */
    uint64_t hits, misses, mappings, waits;
    uint64_t host_bytes;       /* in chunks that are located on the host */
    uint64_t copied_bytes;     /* by compaction, offloading and restoring */
    uint64_t overflowed_bytes; /* the parts of all blocks so far that were placed on the host */
    uint64_t refused_peers;    /* one bit for each device that the driver would not give access */
    double driver_seconds;     /* spent making, mapping and releasing memory */
    cp_backend backend;
    bool always_compact;
    bool needs_repair; /* some live memory is not mapped; see CP_UNMAPPED */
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
/* Gives its pools the options. Those that exist keep their backend. */
void cp_registry_configure(cp_registry *registry, const cp_options *options);

cp_status cp_pool_counters(cp_pool *pool, cp_counters *counters);
cp_status cp_pool_survey(cp_pool *pool, cp_survey *survey);
/* Fills in at most `room` live blocks, and returns how many there are. */
size_t cp_pool_blocks(cp_pool *pool, cp_block_info *blocks, size_t room);
void cp_pool_set_limit(cp_pool *pool, uint64_t limit);
void cp_pool_reset_peak(cp_pool *pool);
/* Returns idle memory to the driver; with `stream`, what other streams have cached stays. During a capture, that is
 * put off until the last one has ended. */
cp_status cp_pool_trim(cp_pool *pool, const uintptr_t *stream);
/* From now on even a hit asks whether the context was reset. For libraries that can reset it. */
void cp_pool_expect_reset(cp_pool *pool);

/* Announces a capture, before it begins. Graphs of one group, unless that is 0, never run at once, and share their
 * temporaries. A `lasting` stream's end will be announced too, if it ever comes. */
cp_status cp_announce_capture(uintptr_t stream, int device, bool lasting, uint64_t group);
/* May follow once the capture has begun, so that frees in other threads can be tied to its graph. */
void cp_announce_capture_begun(uintptr_t stream, int device);
/* Names a stream for any thread, although the per-thread handle means another one in each. */
uint64_t cp_announced_stream_key(uintptr_t stream, int device);
/* With `may_trim`, the trims that were put off happen now, unless another capture is open. */
void cp_announce_capture_end(uint64_t stream_key, bool may_trim);
/* The stream is about to be destroyed. */
void cp_announce_stream_end(uintptr_t stream);
/* The calling thread is about to end, and its default streams with it. */
void cp_announce_thread_end(void);
/* Whether any capture has been announced and not ended. */
bool cp_capture_is_open(void);
