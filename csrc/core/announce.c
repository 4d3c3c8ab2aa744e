/* What callers tell all pools of their streams and captures. */
#include "registry.h"
#include "trim.h"

/* During a capture no fence can be recorded, and the capture may need memory that has been freed already. */
static void fence_before_capture(cp_pool *pool, int device) {
    if ((pool->device != device && pool->device >= 0) || cp_pool_lock_to_change(pool)) return;
    cp_order *order = &pool->order;
    bool uncovered = order->tick > CP_MAX(order->done, order->fence.devices ? order->fence_tick : 0);
    if (uncovered && pool->device >= 0) cp_order_record_fence(order);
    cp_pool_unlock(pool);
}

static void catch_up(cp_pool *pool, int device) {
    (void)device;
    if (cp_pool_lock_to_change(pool)) return;
    cp_pool_catch_up(pool);
    cp_pool_unlock(pool);
}

uint64_t cp_announced_stream_key(uintptr_t stream, int device) {
    return cp_stream_key(&(cp_stream_name){.handle = stream, .device = device});
}

cp_status cp_announce_capture(uintptr_t stream, int device, bool lasting, uint64_t group) {
    CP_TRY(cp_driver_start());
    cp_this_thread()->may_call_cuda = true;
    cp_for_each_pool(fence_before_capture, device);
    return cp_capture_begin(&(cp_stream_name){.handle = stream, .device = device, .lasting = lasting}, group);
}

void cp_announce_capture_begun(uintptr_t handle, int device) {
    cp_stream *stream = cp_stream_at(cp_announced_stream_key(handle, device));
    cp_graph *graph = NULL;
    if (stream && cp_graph_of(stream, true, &graph)) {
        cp_graph_drop(graph);
        cp_graph_of(stream, true, &graph); /* a graph that cannot be watched keeps its memory for ever */
    }
    cp_graph_drop(graph);
    cp_stream_drop(stream);
}

void cp_announce_capture_end(uint64_t stream_key, bool may_trim) {
    if (!cp_device_count()) return; /* forked */
    cp_capture_end(stream_key);
    if (may_trim && !cp_open_captures) cp_for_each_pool(catch_up, -1);
}

static void end_stream(uint64_t key) {
    cp_stream *stream = cp_stream_at(key);
    if (!stream) return;
    cp_stream_close(stream);
    cp_capture_end(key); /* destroying a stream ends its capture */
    cp_stream_drop(stream);
}

void cp_announce_stream_end(uintptr_t handle) {
    if (cp_device_count() && handle > CU_STREAM_PER_THREAD_HANDLE) end_stream(handle);
}

void cp_announce_thread_end(void) {
    for (int device = 0; device < cp_device_count(); device++)
        end_stream(cp_announced_stream_key(CU_STREAM_PER_THREAD_HANDLE, device));
}

bool cp_capture_is_open(void) { return cp_open_captures != 0; }
