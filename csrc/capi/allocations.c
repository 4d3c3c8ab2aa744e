#include "allocations.h"

#include "../record/api.h"
#include "../relocate/api.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* These need no GIL. */
int Py_IsInitialized(void);
void *PyGILState_GetThisThreadState(void);

static cp_table allocations, trusted;

/* Exit. Static destructors free blocks at a time when a call can crash inside the driver. */

static atomic_bool exiting, used;

static void note_exit(void) { exiting = true; }

/* Handlers run in reverse, so one that is registered after the driver has started runs before the driver's own. */
static void note_first_use(void) {
    used = true;
    atexit(note_exit);
}

/* Streams */

cp_status cp_capi_trust_stream(uintptr_t stream, int device) {
    cp_capi_lock();
    cp_status status = stream ? cp_table_reserve(&trusted) : CP_OK;
    if (stream && !status) cp_table_add(&trusted, (cp_allocation){.address = stream, .stream = {stream, device}});
    cp_capi_unlock();
    return status;
}

int cp_trusted_device(uintptr_t stream) {
    cp_capi_lock();
    const cp_allocation *entry = cp_table_find(&trusted, stream);
    int device = entry ? entry->stream.device : -1;
    cp_capi_unlock();
    return device;
}

static cp_stream for_pool(cp_named_stream stream) {
    bool owned = stream.handle <= CU_STREAM_LEGACY_HANDLE || cp_trusted_device(stream.handle) >= 0;
    return (cp_stream){stream.handle, stream.device, .any_stream = stream.device < 0, .owned = owned};
}

static bool is_same(cp_named_stream a, cp_named_stream b) { return a.handle == b.handle && a.device == b.device; }

/* Allocating */

typedef struct {
    char text[24];
} bytes_text;

static bytes_text format_bytes(uint64_t bytes) {
    static const char units[] = "KMGTPE";
    bytes_text result;
    double count = (double)bytes / 1024;
    int unit = 0;
    for (; count >= 1024; unit++) count /= 1024;
    snprintf(result.text, sizeof result.text, "%.2f %ciB", count, units[unit]);
    return result;
}

/* It opens as PyTorch's message does, since programs that shrink their batch look for those words. */
static cp_status explain_shortage(cp_pool *pool, uint64_t size) {
    cp_counters now = {0};
    cp_survey survey = {0};
    cp_pool_counters(pool, &now);
    cp_pool_survey(pool, &survey);
    return cp_fail(CP_NO_MEMORY,
                   "CUDA out of memory. Tried to allocate %s on device %d. cupool holds %s for all libraries, of which "
                   "%s is live and %s is reserved for graphs. Its limit is %s. The device has %s free of %s.",
                   format_bytes(size).text, pool->device, format_bytes(now.held_bytes).text,
                   format_bytes(now.live_bytes).text, format_bytes(survey.graph_bytes).text,
                   now.limit ? format_bytes(now.limit).text : "not set", format_bytes(survey.device_free_bytes).text,
                   format_bytes(survey.device_total_bytes).text);
}

static _Atomic(void (*)(int)) on_shortage;

void cp_capi_on_shortage(void (*handler)(int device)) { on_shortage = handler; }

bool cp_capi_was_used(void) { return used; }

static void make_room(const cp_allocation *allocation, int device) {
    /* A thread that Python does not know must not wait for the GIL, which the thread that started it may hold. */
    void (*handler)(int) = on_shortage;
    if (handler && Py_IsInitialized() && PyGILState_GetThisThreadState()) handler(device);
    cp_sources_trim(device, allocation->source);
}

static cp_status allocate_slowly(cp_allocation *allocation, uint64_t size, int device, uint32_t site) {
    cp_pool *pool = allocation->pool;
    cp_stream stream = for_pool(allocation->stream);
    cp_status status = cp_pool_allocate(pool, size, &stream, site, CP_FIRST_TRY, &allocation->span);
    if (status != CP_NO_MEMORY) return status;
    make_room(allocation, device);
    uint64_t gained;
    if (allocation->source->registry->options.always_compact) cp_pool_compact(pool, size + CP_HUGE_PAGE, &gained);
    status = cp_pool_allocate(pool, size, &stream, site, CP_LAST_TRY, &allocation->span);
    return status == CP_NO_MEMORY || status == CP_UNSUPPORTED ? explain_shortage(pool, size) : status;
}

static cp_status allocate(cp_allocation *allocation, uint64_t size, int device, uint32_t site) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (exiting) return cp_fail(CP_DRIVER_ERROR, "the process is exiting");
    CP_TRY(cp_registry_pool(allocation->source->registry, device, &allocation->pool));
    pthread_once(&once, note_first_use);
    if (allocation->stream.device >= 0 && cp_primary_device() >= 0)
        allocation->span = cp_pool_try_allocate(allocation->pool, size, allocation->stream.handle, site);
    return allocation->span ? CP_OK : allocate_slowly(allocation, size, device, site);
}

static cp_status add_allocation(uint64_t size, int device, cp_named_stream stream, uint32_t site, uint64_t *address) {
    cp_allocation allocation = {.stream = stream};
    cp_capi_lock();
    cp_status status = cp_table_reserve(&allocations);
    if (!status) allocation.source = cp_source_hold();
    cp_capi_unlock();
    if (status) return status;

    status = allocation.source ? allocate(&allocation, CP_MAX(size, 1), device, site) : cp_fail_not_installed();
    if (!status) allocation.address = allocation.span->address;
    if (!status) *address = allocation.address;
    cp_capi_lock();
    if (status)
        cp_table_cancel(&allocations);
    else
        cp_table_add(&allocations, allocation);
    cp_capi_unlock();
    if (status && allocation.source) cp_source_let_go(allocation.source);
    return status;
}

cp_status cp_capi_allocate(uint64_t size, cp_named_stream stream, uint64_t *address) {
    cp_status status = add_allocation(size, stream.device, stream, 0, address);
    if (status == CP_NO_MEMORY) cp_record_failure();
    return status;
}

uint32_t cp_capi_site(void) {
    uint32_t (*site_of_caller)(void) = cp_site_of_caller;
    return site_of_caller ? site_of_caller() : 0;
}

cp_status cp_capi_allocate_any_stream(uint64_t size, int device, uint32_t site, uint64_t *address) {
    return add_allocation(size, device, CP_ANY_STREAM, site, address);
}

/* Freeing */

static cp_status remove_allocation(uint64_t address, cp_allocation *allocation) {
    cp_capi_lock();
    cp_allocation *entry = cp_table_find(&allocations, address);
    while (entry && entry->pins && entry->pool->generation == cp_generation) {
        cp_capi_unlock();
        sched_yield();
        cp_capi_lock();
        entry = cp_table_find(&allocations, address);
    }
    cp_status status = CP_OK;
    if (!entry) {
        status = cp_fail(CP_BAD_POINTER, "%#llx is not a block from cupool_malloc, or has been freed already",
                         (unsigned long long)address);
    } else if (entry->pool->generation != cp_generation) {
        status = cp_fail_forked();
    } else {
        *allocation = *entry;
        cp_table_remove(&allocations, entry);
    }
    cp_capi_unlock();
    return status;
}

static void give_back(const cp_allocation *allocation, const cp_named_stream *given) {
    cp_named_stream last = given ? *given : allocation->stream;
    if (last.device == allocation->pool->device && cp_pool_try_free(allocation->pool, allocation->span, last.handle))
        return;
    cp_stream streams[2] = {for_pool(last), for_pool(allocation->recorded)};
    if (!given && !streams->owned) streams->device = -1; /* so the handle is not touched */
    /* Nothing else would ever tell the pool that the first stream has finished. */
    if (!is_same(last, allocation->stream) && !is_same(allocation->recorded, allocation->stream) &&
        !for_pool(allocation->stream).owned)
        streams[1] = for_pool(CP_ANY_STREAM);
    cp_pool_free(allocation->pool, allocation->span, streams, streams[1].handle || streams[1].any_stream ? 2 : 1);
}

cp_status cp_capi_free(uint64_t address, const cp_named_stream *stream) {
    cp_allocation allocation = {0};
    CP_TRY(remove_allocation(address, &allocation));
    if (exiting || !Py_IsInitialized()) return CP_OK;
    give_back(&allocation, stream);
    cp_source_let_go(allocation.source);
    return CP_OK;
}

cp_status cp_capi_free_any_stream(uint64_t address) { return cp_capi_free(address, &CP_ANY_STREAM); }

/* Other streams. One that may be destroyed can be asked only in a call that supplies it. An allocation keeps one such
 * stream to supply at the free; with more, or with no allocation, the block waits for the whole device. */

static cp_status record_foreign(cp_source *source, uint64_t address, cp_stream stream) {
    cp_status status = CP_BAD_POINTER;
    stream.any_stream |= !stream.owned;
    for (int device = 0; source && device < CP_MAX_DEVICES && status == CP_BAD_POINTER; device++) {
        cp_pool *pool = cp_registry_peek(source->registry, device);
        if (pool) status = cp_pool_record(pool, NULL, address, &stream);
    }
    if (source) cp_source_let_go(source);
    if (status != CP_BAD_POINTER) return status;
    return cp_fail(status, "%#llx is not in a live block of the pool", (unsigned long long)address);
}

cp_status cp_capi_record(uint64_t address, cp_named_stream named) {
    if (exiting) return CP_OK;
    cp_stream stream = for_pool(named);
    cp_capi_lock();
    cp_allocation *entry = cp_table_find(&allocations, address);
    if (!entry) {
        cp_source *source = cp_source_hold();
        cp_capi_unlock();
        return record_foreign(source, address, stream);
    }
    if (!stream.owned && !is_same(named, entry->stream)) {
        /* The per-thread handle would name another stream at a free in another thread. */
        if (!entry->recorded.handle && named.handle != CU_STREAM_PER_THREAD_HANDLE) entry->recorded = named;
        stream.any_stream = !is_same(named, entry->recorded);
    }
    entry->pins++;
    cp_allocation allocation = *entry;
    cp_capi_unlock();

    cp_status status = cp_pool_record(allocation.pool, allocation.span, address, &stream);
    cp_capi_lock();
    entry = cp_table_find(&allocations, address);
    if (entry) entry->pins--;
    cp_capi_unlock();
    return status;
}

cp_status cp_capi_counters(int device, cp_counters *counters) {
    cp_capi_lock();
    cp_source *source = cp_source_hold();
    cp_capi_unlock();
    if (!source) return cp_fail_not_installed();
    cp_pool *pool = cp_registry_peek(source->registry, device);
    *counters = (cp_counters){0};
    cp_status status = pool ? cp_pool_counters(pool, counters) : CP_OK;
    cp_source_let_go(source);
    return status;
}
