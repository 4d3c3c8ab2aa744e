/* What Python reaches through cffi, and the types that every layer shares. */
#ifndef CUPOOL_API_H
#define CUPOOL_API_H
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    CP_OK,
    CP_NOT_CACHED,    /* the caller asked for cached memory only, and there is none */
    CP_CAPTURING,     /* an open capture forbids waiting for the GPU */
    CP_NOT_INSTALLED, /* the C interface has no pool to allocate from */
    CP_UNSUPPORTED,   /* the backend or the driver cannot do this */
    CP_NO_MEMORY,
    CP_NO_HOST_MEMORY,
    CP_NO_DRIVER,
    CP_DRIVER_ERROR,
    CP_FORKED,
    CP_CONTEXT_LOST,
    CP_BAD_DEVICE,
    CP_BAD_POINTER
} cp_status;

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
    uint64_t compactable_bytes; /* what cp_pool_compact could gain */
} cp_survey;

typedef struct {
    uint64_t address, size, stream;
    uint32_t site;
} cp_block_info;

typedef struct {
    char name[128];
    uint64_t total_bytes;
    int vmm;
} cp_device_info;

typedef struct cp_pool cp_pool;
typedef struct cp_registry cp_registry;

/* Why this thread's last call failed. */
const char *cp_error(void);
/* For tests: fail the nth host allocation from now (0: none), and all later ones too if `forever`. */
void cp_fail_host_allocation(long nth, bool forever);
/* For tests: read /proc and /sys under this folder, which the caller keeps alive. */
void cp_set_system_root(const char *folder);

/* Finds the driver without starting it, so that the process may still fork. */
cp_status cp_driver_find(void);
cp_status cp_driver_start(void);
cp_status cp_driver_describe(int *version, int *devices);
cp_status cp_device_describe(int device, cp_device_info *info);
/* The device of this thread's context; -1 if it has none, and CP_UNKNOWN_DEVICE if the driver will not say. */
int cp_current_device(void);
/* Bit d is set if device d has a primary context. Starts nothing. */
uint64_t cp_active_devices(void);
/* Waits for every active device, unless a stream is known to be capturing. */
cp_status cp_wait_for_devices(void);

/* Between these calls, `stream` may be capturing. */
cp_status cp_capture_begin(uintptr_t stream, int device);
void cp_capture_end(uintptr_t stream);
/* The graph that `stream` is capturing never runs at once with others of this group, so they share scratch memory. */
void cp_capture_share(uintptr_t stream, uint64_t group);
/* Whether any capture has been announced and not ended. */
bool cp_capture_is_open(void);

cp_status cp_registry_pool(cp_registry *registry, int device, cp_pool **pool);
cp_pool *cp_registry_find(cp_registry *registry, int device);

cp_status cp_pool_counters(cp_pool *pool, cp_counters *counters);
cp_status cp_pool_survey(cp_pool *pool, cp_survey *survey);
/* Fills in at most `room` live blocks, and returns how many there are. */
size_t cp_pool_blocks(cp_pool *pool, cp_block_info *blocks, size_t room);
/* NULL if every invariant holds, or else the first that does not. */
const char *cp_pool_check(cp_pool *pool);
void cp_pool_set_limit(cp_pool *pool, uint64_t limit);
void cp_pool_reset_peak(cp_pool *pool);
/* Finds out which streams have finished, without waiting. Call it before a capture, and again after beginning one on
 * the per-thread stream. */
void cp_pool_poll(cp_pool *pool);
/* Returns idle memory to the driver; with `stream`, what other streams have cached stays. */
cp_status cp_pool_trim(cp_pool *pool, const uintptr_t *stream);
/* From now on even a hit asks whether the context was reset. For libraries that can reset it. */
void cp_pool_expect_reset(cp_pool *pool);

/* These three move live memory and keep its addresses. No other thread may queue GPU work meanwhile. */
cp_status cp_pool_compact(cp_pool *pool, uint64_t wanted, uint64_t *gained);
/* They take `count` addresses, each within a live block. With none, they move everything. */
cp_status cp_pool_offload(cp_pool *pool, const uint64_t *addresses, size_t count);
cp_status cp_pool_restore(cp_pool *pool, const uint64_t *addresses, size_t count);

/* Adds the hook's types and functions to this module. */
void cp_hook_publish(void);

#endif
