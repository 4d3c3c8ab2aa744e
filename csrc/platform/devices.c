#include "devices.h"

/* Contexts */

int cp_primary_device(void) {
    void *context = NULL;
    int count = cp_device_count();
    if (!count || cp_cu.CtxGetCurrent(&context) || !context) return -1;
    for (int device = 0; device < count; device++)
        if (cp_primary_context(device) == context) return device;
    return -1;
}

cp_status cp_adopt_context(int device, uint64_t *foreign_id) {
    void *context;
    int current;
    *foreign_id = 0;
    CP_TRY(CU(CtxGetCurrent, &context));
    if (context == cp_primary_context(device) || !cp_primary_context(device)) return CP_OK;
    /* The runtime's current device is 0 in a thread with no context, and an allocation must not change that. */
    if (!context) return device == 0 ? CU(CtxSetCurrent, cp_primary_context(0)) : CP_OK;
    CP_TRY(CU(CtxGetDevice, &current));
    return current == device ? CU(CtxGetId, context, foreign_id) : CP_OK;
}

/* Threads */

static atomic_int threads_on[CP_MAX_DEVICES]; /* the living ones that have allocated there */
static pthread_key_t at_thread_exit;

static void forget_thread(void *thread) {
    CP_FOR_EACH_DEVICE (device, ((cp_thread_info *)thread)->devices) threads_on[device]--;
}

__attribute__((constructor)) static void watch_threads(void) { pthread_key_create(&at_thread_exit, forget_thread); }

void cp_note_thread(int device) {
    cp_thread_info *thread = cp_this_thread();
    if (thread->devices & cp_bit(device)) return;
    pthread_setspecific(at_thread_exit, thread);
    thread->devices |= cp_bit(device);
    thread->may_call_cuda = true;
    threads_on[device]++;
}

/* Waiting */

static cp_status check_access(int peer, uint64_t address, bool *has_access) {
    uint64_t seen;
    CP_ENTER(peer);
    *has_access = cp_cu.PointerGetAttribute(&seen, CU_POINTER_DEVICE_ADDRESS, address) != CU_INVALID_VALUE;
    return CP_OK;
}

/* No call tells whether peer access is enabled, but it decides whether a peer can reach a plain allocation. */
static cp_status remove_strangers(int device, uint64_t candidates, uint64_t *devices) {
    uint64_t address;
    CP_ENTER(device);
    CP_TRY(CU(MemAlloc, &address, 1));
    CP_FOR_EACH_DEVICE (peer, candidates) {
        bool has_access = true;
        check_access(peer, address, &has_access);
        if (!has_access) *devices &= ~cp_bit(peer);
    }
    return CU(MemFree, address);
}

cp_status cp_find_devices_to_await(int device, uint64_t users, uint64_t *devices) {
    CP_TRY(cp_find_active_devices(devices));
    uint64_t mine = cp_this_thread()->devices, others = 0;
    CP_FOR_EACH_DEVICE (each, *devices & ~users)
        if (each != device && threads_on[each] > (int)(mine >> each & 1)) others |= cp_bit(each);
    if (device < 0) *devices &= mine | ~others; /* cuMemFreeHost does its own waiting */
    if (device >= 0 && others && *devices & cp_bit(device)) remove_strangers(device, others, devices);
    return CP_OK;
}

static cp_status synchronize(int device, void *unused) {
    (void)device, (void)unused;
    return cp_driver_status("cuCtxSynchronize", cp_cu.CtxSynchronize());
}

cp_status cp_wait_for(uint64_t devices) { return cp_without_captures(devices, synchronize, NULL); }

cp_status cp_wait_for_devices(void) {
    uint64_t devices;
    CP_TRY(cp_find_active_devices(&devices));
    return cp_device_count() ? cp_wait_for(devices) : CP_OK;
}

static cp_status wait_for_stream(cp_stream *stream, void *device) {
    cp_marker *marker = NULL;
    if (stream->device == *(int *)device) cp_stream_cover(stream, stream->marks, false, &marker);
    cp_status status = marker ? cp_marker_wait(marker) : CP_OK;
    cp_marker_drop(marker);
    return status;
}

cp_status cp_wait_beside_capture(int device) {
    uint64_t address;
    CP_TRY(cp_streams_visit(wait_for_stream, &device));
    CP_ENTER(device);
    /* A full device has no room even for one byte, but managed memory needs none. */
    if (CU(MemAlloc, &address, 1)) CP_TRY(CU(MemAllocManaged, &address, 1, CU_ATTACH_GLOBAL));
    return CU(MemFree, address);
}

/* Fences */

static cp_status record_on(int device, void *context) {
    cp_fence *fence = context;
    CP_TRY(cp_marker_record(device, CP_ALL_STREAMS, &fence->markers[device]));
    fence->devices |= cp_bit(device);
    return CP_OK;
}

cp_status cp_fence_record(cp_fence *fence) {
    uint64_t devices;
    cp_fence fresh = {0};
    CP_TRY(cp_find_active_devices(&devices));
    cp_status status = cp_without_captures(devices, record_on, &fresh);
    cp_fence_drop(status ? &fresh : fence);
    if (!status) *fence = fresh;
    return status;
}

bool cp_fence_is_complete(const cp_fence *fence) {
    CP_FOR_EACH_DEVICE (device, fence->devices)
        if (!cp_marker_is_complete(fence->markers[device])) return false;
    return true;
}

cp_status cp_fence_wait(const cp_fence *fence) {
    CP_FOR_EACH_DEVICE (device, fence->devices) CP_TRY(cp_marker_wait(fence->markers[device]));
    return CP_OK;
}

cp_fence cp_fence_share(const cp_fence *fence) {
    CP_FOR_EACH_DEVICE (device, fence->devices) cp_marker_share(fence->markers[device]);
    return *fence;
}

void cp_fence_drop(cp_fence *fence) {
    CP_FOR_EACH_DEVICE (device, fence->devices) cp_marker_drop(fence->markers[device]);
    fence->devices = 0;
}
