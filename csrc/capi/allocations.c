#include "allocations.h"

#include "../record/api.h"
#include "../relocate/recover.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* These need no GIL. */
int Py_IsInitialized(void);
void *PyGILState_GetThisThreadState(void);

static cp_table allocations;

/* Exit. Static destructors free blocks at a time when a call can crash inside the driver. */

static atomic_bool exiting;

static void note_exit(void) { exiting = true; }

/* Handlers run in reverse, so one that is registered after the driver has started runs before the driver's own. */
static void note_first_use(void) { atexit(note_exit); }

/* Streams */

/* The reference to the stream's record is never dropped. */
cp_status cp_capi_trust_stream(uintptr_t stream, int device) {
    cp_stream *record;
    CP_TRY(cp_driver_start());
    return cp_stream_find(&(cp_stream_name){.handle = stream, .device = device, .lasting = true}, true, &record);
}

int cp_trusted_device(uintptr_t handle) {
    cp_stream *stream = handle > CU_STREAM_PER_THREAD_HANDLE ? cp_stream_at(handle) : NULL;
    int device = stream && stream->lasting ? stream->device : -1;
    cp_stream_drop(stream);
    return device;
}

static cp_stream_name for_pool(cp_named_stream stream) {
    return (cp_stream_name){.handle = stream.handle, .device = stream.device, .any_stream = stream.device < 0};
}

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

static bool make_room(void *source, int device, uint64_t size, int round) {
    (void)size;
    if (round) return false;
    /* A thread that Python does not know must not wait for the GIL, which the thread that started it may hold. */
    void (*handler)(int) = on_shortage;
    if (handler && Py_IsInitialized() && PyGILState_GetThisThreadState()) handler(device);
    cp_sources_trim(device, source);
    return true;
}

static cp_status allocate_slowly(cp_allocation *allocation, uint64_t size, uint32_t site) {
    cp_room_maker maker = {make_room, allocation->source};
    cp_status status =
        cp_allocate(allocation->pool, size, for_pool(allocation->stream), site, maker, &allocation->block);
    return cp_is_shortage(status) ? explain_shortage(allocation->pool, size) : status;
}

static cp_status allocate(cp_allocation *allocation, uint64_t size, int device, uint32_t site) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (exiting) return cp_fail(CP_DRIVER_ERROR, "the process is exiting");
    CP_TRY(cp_registry_pool(allocation->source->registry, device, &allocation->pool));
    pthread_once(&once, note_first_use);
    if (allocation->stream.device >= 0 && cp_primary_device() >= 0)
        allocation->block = cp_pool_try_allocate(allocation->pool, size, allocation->stream.handle, site);
    return allocation->block ? CP_OK : allocate_slowly(allocation, size, site);
}

static cp_status add_allocation(uint64_t size, int device, cp_named_stream stream, uint32_t site, uint64_t *address) {
    cp_allocation allocation = {.stream = stream};
    cp_capi_lock();
    cp_status status = cp_table_reserve(&allocations);
    if (!status) allocation.source = cp_source_hold();
    cp_capi_unlock();
    if (status) return status;

    status = allocation.source ? allocate(&allocation, CP_MAX(size, 1), device, site) : cp_fail_not_installed();
    if (!status) allocation.address = allocation.block->address;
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
    bool may_name = given || last.handle <= CU_STREAM_LEGACY_HANDLE || cp_trusted_device(last.handle) >= 0;
    bool on_device = last.device == allocation->pool->device;
    if (may_name && on_device && cp_pool_try_free(allocation->pool, allocation->block, last.handle)) return;
    cp_stream_name stream = for_pool(last);
    cp_pool_free(allocation->pool, allocation->block, &stream, may_name);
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

/* Other streams */

static cp_status record_foreign(cp_source *source, uint64_t address, cp_stream_name stream) {
    cp_status status = CP_BAD_POINTER;
    for (int device = 0; source && device < CP_MAX_DEVICES && status == CP_BAD_POINTER; device++) {
        cp_pool *pool = cp_registry_peek(source->registry, device);
        if (pool) status = cp_pool_record(pool, NULL, address, stream, true);
    }
    if (source) cp_source_let_go(source);
    if (status != CP_BAD_POINTER) return status;
    return cp_fail(status, "%#llx is not in a live block of the pool", (unsigned long long)address);
}

cp_status cp_capi_record(uint64_t address, cp_named_stream named) {
    if (exiting) return CP_OK;
    cp_stream_name stream = for_pool(named);
    cp_capi_lock();
    cp_allocation *entry = cp_table_find(&allocations, address);
    if (!entry) {
        cp_source *source = cp_source_hold();
        cp_capi_unlock();
        return record_foreign(source, address, stream);
    }
    entry->pins++;
    cp_allocation allocation = *entry;
    cp_capi_unlock();

    cp_status status = cp_pool_record(allocation.pool, allocation.block, address, stream, true);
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
