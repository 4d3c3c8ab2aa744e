#include "lender.h"

#include "../record/api.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

int Py_IsInitialized(void); /* needs no GIL */

static cp_table loans, trusted;

/* Exit. Static destructors free blocks at a time when a call can crash inside the driver. */

static atomic_bool exiting;

static void note_exit(void) { exiting = true; }

/* Handlers run in reverse, so one that is registered after the driver has started runs before the driver's own. */
static void watch_exit(void) { atexit(note_exit); }

/* Streams */

cp_status cp_lender_trust_stream(uintptr_t stream, int device) {
    cp_lender_lock();
    cp_status status = stream ? cp_table_reserve(&trusted) : CP_OK;
    if (stream && !status) cp_table_add(&trusted, (cp_loan){.address = stream, .stream = {stream, device}});
    cp_lender_unlock();
    return status;
}

int cp_trusted_device(uintptr_t stream) {
    cp_lender_lock();
    const cp_loan *entry = cp_table_find(&trusted, stream);
    int device = entry ? entry->stream.device : -1;
    cp_lender_unlock();
    return device;
}

static cp_stream for_pool(cp_named_stream stream) {
    bool lasting = stream.handle <= CU_STREAM_LEGACY_HANDLE || cp_trusted_device(stream.handle) >= 0;
    return (cp_stream){stream.handle, stream.device, .unseen = stream.device < 0, .lasting = lasting};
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

/* A caller with no stream can take only idle memory. Rather than grow beside what busy streams have freed, it waits. */
static cp_status allocate_unseen(cp_loan *loan, uint64_t size, cp_stream *stream, uint32_t site) {
    cp_status status = cp_pool_allocate(loan->pool, size, stream, site, true, &loan->span);
    if (status != CP_NOT_NOW) return status;
    cp_counters now;
    CP_TRY(cp_pool_counters(loan->pool, &now));
    if (now.held_bytes - now.live_bytes > now.held_bytes / 100) cp_wait_for_devices();
    return cp_pool_allocate(loan->pool, size, stream, site, false, &loan->span);
}

static cp_status allocate(cp_loan *loan, uint64_t size, int device, uint32_t site) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (exiting) return cp_fail(CP_DRIVER_ERROR, "the process is exiting");
    CP_TRY(cp_registry_pool(loan->source->registry, device, &loan->pool));
    pthread_once(&once, watch_exit);
    if (loan->stream.device >= 0 && (loan->span = cp_pool_try_allocate(loan->pool, size, loan->stream.handle, site)))
        return CP_OK;
    cp_stream stream = for_pool(loan->stream);
    cp_status status = stream.unseen ? allocate_unseen(loan, size, &stream, site)
                                     : cp_pool_allocate(loan->pool, size, &stream, site, false, &loan->span);
    if (status == CP_NO_MEMORY) {
        cp_sources_trim(device, loan->source);
        status = cp_pool_allocate(loan->pool, size, &stream, site, false, &loan->span);
    }
    return status == CP_NO_MEMORY ? explain_shortage(loan->pool, size) : status;
}

static cp_status lend(uint64_t size, int device, cp_named_stream stream, uint32_t site, uint64_t *address) {
    cp_loan loan = {.stream = stream};
    cp_lender_lock();
    cp_status status = cp_table_reserve(&loans);
    if (!status) loan.source = cp_source_hold();
    cp_lender_unlock();
    if (status) return status;

    status = loan.source ? allocate(&loan, CP_MAX(size, 1), device, site) : cp_fail_not_installed();
    if (!status) *address = loan.address = loan.span->address;
    cp_lender_lock();
    if (status)
        cp_table_cancel(&loans);
    else
        cp_table_add(&loans, loan);
    cp_lender_unlock();
    if (status && loan.source) cp_source_let_go(loan.source);
    return status;
}

cp_status cp_lend(uint64_t size, cp_named_stream stream, uint64_t *address) {
    cp_status status = lend(size, stream.device, stream, 0, address);
    if (status == CP_NO_MEMORY) cp_record_failure();
    return status;
}

uint32_t cp_lender_site(void) {
    uint32_t (*site_of_caller)(void) = cp_site_of_caller;
    return site_of_caller ? site_of_caller() : 0;
}

cp_status cp_lend_unseen(uint64_t size, int device, uint32_t site, uint64_t *address) {
    return lend(size, device, CP_ANY_STREAM, site, address);
}

/* Freeing */

static cp_status end_loan(uint64_t address, cp_loan *loan) {
    cp_lender_lock();
    cp_loan *entry;
    while ((entry = cp_table_find(&loans, address)) && entry->pins && entry->pool->generation == cp_generation) {
        cp_lender_unlock();
        sched_yield();
        cp_lender_lock();
    }
    cp_status status = CP_OK;
    if (!entry) {
        status = cp_fail(CP_BAD_POINTER, "%#llx is not a block from cupool_malloc, or has been freed already",
                         (unsigned long long)address);
    } else if (entry->pool->generation != cp_generation) {
        status = cp_fail_forked();
    } else {
        *loan = *entry;
        cp_table_remove(&loans, entry);
    }
    cp_lender_unlock();
    return status;
}

static void give_back(const cp_loan *loan, const cp_named_stream *given) {
    cp_named_stream last = given ? *given : loan->stream;
    if (last.device == loan->pool->device && cp_pool_try_free(loan->pool, loan->span, last.handle)) return;
    cp_stream streams[2] = {for_pool(last), for_pool(loan->recorded)};
    if (!given && !streams->lasting) streams->device = -1; /* so the handle is not touched */
    /* Nothing else would ever tell the pool that the first stream has finished. */
    if (!is_same(last, loan->stream) && !is_same(loan->recorded, loan->stream) && !for_pool(loan->stream).lasting)
        streams[1] = for_pool(CP_ANY_STREAM);
    cp_pool_free(loan->pool, loan->span, streams, streams[1].handle || streams[1].unseen ? 2 : 1);
}

cp_status cp_take_back(uint64_t address, const cp_named_stream *stream) {
    cp_loan loan = {0};
    CP_TRY(end_loan(address, &loan));
    if (exiting || !Py_IsInitialized()) return CP_OK;
    give_back(&loan, stream);
    cp_source_let_go(loan.source);
    return CP_OK;
}

cp_status cp_take_back_unseen(uint64_t address) { return cp_take_back(address, &CP_ANY_STREAM); }

/* Other streams. One that may be destroyed can be asked only in a call that supplies it. A loan keeps one such stream
 * to supply at the free; with more, or with no loan, the block waits for the whole device. */

static cp_status record_unlent(cp_source *source, uint64_t address, cp_stream stream) {
    cp_status status = CP_BAD_POINTER;
    stream.unseen |= !stream.lasting;
    for (int device = 0; source && device < CP_MAX_DEVICES && status == CP_BAD_POINTER; device++) {
        cp_pool *pool = cp_registry_peek(source->registry, device);
        if (pool) status = cp_pool_record(pool, NULL, address, &stream);
    }
    if (source) cp_source_let_go(source);
    if (status != CP_BAD_POINTER) return status;
    return cp_fail(status, "%#llx is not in a live block of the pool", (unsigned long long)address);
}

cp_status cp_lender_record(uint64_t address, cp_named_stream named) {
    if (exiting) return CP_OK;
    cp_stream stream = for_pool(named);
    cp_lender_lock();
    cp_loan *entry = cp_table_find(&loans, address);
    if (!entry) {
        cp_source *source = cp_source_hold();
        cp_lender_unlock();
        return record_unlent(source, address, stream);
    }
    if (!stream.lasting && !is_same(named, entry->stream)) {
        /* The per-thread handle would name another stream at a free in another thread. */
        if (!entry->recorded.handle && named.handle != CU_STREAM_PER_THREAD_HANDLE) entry->recorded = named;
        stream.unseen = !is_same(named, entry->recorded);
    }
    entry->pins++;
    cp_loan loan = *entry;
    cp_lender_unlock();

    cp_status status = cp_pool_record(loan.pool, loan.span, address, &stream);
    cp_lender_lock();
    if ((entry = cp_table_find(&loans, address))) entry->pins--;
    cp_lender_unlock();
    return status;
}

cp_status cp_lender_counters(int device, cp_counters *counters) {
    cp_lender_lock();
    cp_source *source = cp_source_hold();
    cp_lender_unlock();
    if (!source) return cp_fail_not_installed();
    cp_pool *pool = cp_registry_peek(source->registry, device);
    *counters = (cp_counters){0};
    cp_status status = pool ? cp_pool_counters(pool, counters) : CP_OK;
    cp_source_let_go(source);
    return status;
}
