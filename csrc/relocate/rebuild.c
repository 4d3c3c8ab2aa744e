#include "rebuild.h"

#include "../core/trim.h"

#include <stdlib.h>

bool cp_is_in_use(cp_pool *pool, const cp_span *span) {
    return !span->is_edge && !cp_is_hole(cp_space_of(pool), span) && !cp_is_reclaimable(pool, span);
}

static cp_span *span_at(cp_span *near, uint64_t address) {
    while (near->address > address) near = near->previous;
    while (cp_end(near) <= address) near = near->next;
    return near;
}

/* The size of the first stretch of pages in use from `*start` to `end`, or 0. It moves `*start` there. */
static uint64_t next_stretch(cp_pool *pool, cp_span **near, uint64_t *start, uint64_t end) {
    uint64_t page = cp_backing_of(pool)->page, used_until = 0;
    if (*start >= end) return 0;
    *near = span_at(*near, *start);
    for (const cp_span *span = *near; !span->is_edge && span->address < end; span = span->next) {
        if (used_until && span->address >= used_until + page) break;
        if (!cp_is_in_use(pool, span)) continue;
        if (!used_until) *start = CP_MAX(*start, cp_round_down(span->address, page));
        used_until = CP_MIN(end, cp_round_up(cp_end(span), page));
    }
    return cp_excess(used_until, *start);
}

uint64_t cp_bytes_in_use(cp_pool *pool, const cp_chunk *chunk, cp_span *near) {
    uint64_t bytes = 0;
    for (uint64_t at = chunk->address, size = 1; size; at += size) {
        size = next_stretch(pool, &near, &at, cp_chunk_end(chunk));
        bytes += size;
    }
    return bytes;
}

typedef struct {
    cp_pool *pool;
    cp_chunk *old;
    cp_span *near;
    cp_lane *staging; /* where the new chunks are mapped for the copies */
    size_t count;
    struct successor {
        cp_chunk *chunk;
        uint64_t home;
    } *successors;
    cp_mapping *records; /* for their mappings, linked by `next` */
} rebuilding;

/* Preparing, which can fail and changes nothing that is in use */

static cp_status add_successor(rebuilding *job, uint64_t home, uint64_t size, bool on_host) {
    cp_space *space = cp_space_of(job->pool);
    cp_chunk *chunk;
    if (!on_host && size > cp_space_room(space)) return cp_fail(CP_NO_MEMORY, "the pool's limit was reached");
    cp_status status = on_host ? cp_host_chunk_create(&job->pool->placer.host, &space->backing, size, &chunk)
                               : cp_backing_create(&space->backing, size, CP_ON_DEVICE, &chunk);
    if (status) return on_host && status == CP_NO_MEMORY ? CP_NO_HOST_MEMORY : status;
    job->successors[job->count++] = (struct successor){chunk, home};
    for (const cp_mapping *mapping = job->old->mappings; mapping; mapping = mapping->next) {
        cp_mapping *record = cp_new(sizeof *record);
        if (!record) return CP_NO_HOST_MEMORY;
        record->next = job->records;
        job->records = record;
    }
    CP_TRY(cp_lane_append(&space->lanes, job->staging, chunk));
    return CU(MemcpyDtoDAsync, job->staging->last->address, home, size, CU_STREAM_LEGACY_HANDLE);
}

static cp_status add_successors(rebuilding *job, cp_layout plan) {
    cp_placer *placer = &job->pool->placer;
    uint64_t most = cp_policy_standard_chunk(&placer->policy, &placer->space, placer->live);
    cp_span *near = job->near;
    for (uint64_t at = job->old->address, size;; at += size) {
        size = next_stretch(job->pool, &near, &at, cp_chunk_end(job->old));
        if (!size) return CP_OK;
        bool on_host = at >= plan.host_start && at < plan.host_end;
        uint64_t border = on_host ? plan.host_end : at < plan.host_start ? plan.host_start : UINT64_MAX;
        size = CP_MIN(CP_MIN(size, border - at), most);
        CP_TRY(add_successor(job, at, size, on_host));
    }
}

static cp_status prepare(rebuilding *job, cp_layout plan) {
    cp_space *space = cp_space_of(job->pool);
    cp_status status = add_successors(job, plan);
    /* The new chunks are discarded after a failure, so the copies must be over either way. */
    cp_status copied = CU(StreamSynchronize, CU_STREAM_LEGACY_HANDLE);
    if (copied) cp_cu.CtxSynchronize();
    CP_TRY(status ? status : copied);
    CP_TRY(cp_heap_reserve(&space->heap, 4 * (job->count + 2)));
    return cp_backing_unmap(&space->backing, job->old);
}

/* Committing, which only changes records */

/* Gives the spans over a chunk the zone of its location. */
static void update_zones(cp_heap *heap, cp_span *near, const cp_chunk *chunk) {
    for (uint64_t at = chunk->address; at < cp_chunk_end(chunk);) {
        cp_span *span = near = span_at(near, at);
        uint64_t end = CP_MIN(cp_end(span), cp_chunk_end(chunk));
        cp_zone zone = cp_is_on_host(chunk) ? CP_ON_HOST : CP_MIN(span->segment_zone, CP_LARGE);
        if (span->zone != zone && span->list) {
            cp_free_list *list = span->list;
            span = cp_heap_take(heap, span, at, end - at);
            span->zone = zone;
            near = cp_heap_put(heap, span, list, 0);
        } else if (span->zone != zone) {
            if (span->address < at) span = cp_heap_split(heap, span, at);
            if (cp_end(span) > end) cp_heap_split(heap, span, end);
            span->zone = zone;
        }
        at = end;
    }
}

static void commit(rebuilding *job) {
    cp_space *space = cp_space_of(job->pool);
    cp_chunk *old = job->old;
    uint64_t at = old->address, end = cp_chunk_end(old);
    for (cp_mapping *mapping = old->mappings; mapping; mapping = mapping->next) {
        for (const struct successor *each = job->successors; each < job->successors + job->count; each++) {
            cp_mapping *record = job->records;
            job->records = record->next;
            cp_backing_owe(&space->backing, each->chunk, mapping->address + (each->home - old->address), record);
            if (mapping->lane) cp_lane_insert(&space->lanes, record, mapping);
        }
    }
    cp_lanes_remove_chunk(&space->lanes, old);
    cp_backing_discard(&space->backing, old);
    for (size_t i = 0; i <= job->count; i++) {
        uint64_t unused = (i < job->count ? job->successors[i].home : end) - at;
        if (unused) cp_space_make_hole(space, cp_heap_take(&space->heap, span_at(job->near, at), at, unused));
        if (i == job->count) break;
        cp_chunk *chunk = job->successors[i].chunk;
        cp_backing_set_home(&space->backing, chunk, job->successors[i].home);
        update_zones(&space->heap, job->near, chunk);
        job->pool->copied_bytes += chunk->size;
        at = cp_chunk_end(chunk);
    }
    job->count = 0;
}

static void clean_up(rebuilding *job) {
    cp_space *space = cp_space_of(job->pool);
    if (job->staging) cp_lane_clear(&space->lanes, job->staging);
    while (job->count) cp_backing_discard(&space->backing, job->successors[--job->count].chunk);
    for (cp_mapping *record = job->records, *next; record; record = next) {
        next = record->next;
        free(record);
    }
    free(job->successors);
}

cp_status cp_rebuild(cp_pool *pool, cp_chunk *old, cp_span *near, cp_layout plan) {
    cp_space *space = cp_space_of(pool);
    rebuilding job = {pool, old, near, .successors = cp_new(old->size / space->backing.page * sizeof *job.successors)};
    cp_status status = job.successors ? cp_lane_open(&space->lanes, old->size, 0, &job.staging) : CP_NO_HOST_MEMORY;
    if (!status) status = prepare(&job, plan);
    if (!status) commit(&job);
    clean_up(&job);
    char reason[CP_MESSAGE_BYTES];
    cp_save_error(reason);
    cp_status swept = cp_lanes_sweep(&space->lanes);
    CP_TRY(cp_backing_repair(&space->backing));
    if (status) return cp_fail(status, "%s", reason);
    /* The old chunk is gone, so no caller may take a failure here for a shortage and try it again. */
    return swept ? CP_DRIVER_ERROR : CP_OK;
}
