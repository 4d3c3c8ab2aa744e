#include "devices.h"

#include <pthread.h>

enum { MOST_EXTRA_CONTEXTS = 64 };

typedef struct {
    void *context;
    uint64_t id; /* a destroyed context's handle can be given out again */
    int device;
} extra_context;

static pthread_mutex_t extras_lock = PTHREAD_MUTEX_INITIALIZER;
static extra_context extras[MOST_EXTRA_CONTEXTS];
static atomic_int extra_count;

/* The thread that allocated last on each device, and every device that it had allocated on by then. */
static atomic_uint last_thread[CP_MAX_DEVICES];
static atomic_uint_least64_t last_threads_devices[CP_MAX_DEVICES];

int cp_primary_device(void) {
    void *context = NULL;
    int count = cp_device_count();
    if (!count || cp_cu.CtxGetCurrent(&context) || !context) return -1;
    for (int device = 0; device < count; device++)
        if (cp_primary_context(device) == context) return device;
    return -1;
}

/* Contexts that are not primary */

/* The lock must be held. */
static void forget_destroyed_contexts(void) {
    for (int i = extra_count - 1; i >= 0; i--) {
        uint64_t id = 0;
        int result = cp_cu.CtxGetId(extras[i].context, &id);
        bool destroyed = result ? result == CU_INVALID_CONTEXT || result == CU_CONTEXT_DESTROYED : id != extras[i].id;
        if (destroyed) extras[i] = extras[--extra_count];
    }
}

/* Copies the device's extra contexts to `found`, and returns their number. */
static int list_extra_contexts(int device, void *found[MOST_EXTRA_CONTEXTS]) {
    int count = 0;
    if (!extra_count) return 0;
    pthread_mutex_lock(&extras_lock);
    forget_destroyed_contexts();
    for (int i = 0; i < extra_count; i++)
        if (extras[i].device == device) found[count++] = extras[i].context;
    pthread_mutex_unlock(&extras_lock);
    return count;
}

bool cp_has_extra_context(int device) {
    void *found[MOST_EXTRA_CONTEXTS];
    return list_extra_contexts(device, found) > 0;
}

static cp_status remember(void *context, int device) {
    extra_context extra = {.context = context, .device = device};
    CP_TRY(CU(CtxGetId, context, &extra.id));
    pthread_mutex_lock(&extras_lock);
    forget_destroyed_contexts();
    int place = 0;
    while (place < extra_count && extras[place].id != extra.id) place++;
    if (place == extra_count && place < MOST_EXTRA_CONTEXTS) extras[extra_count++] = extra;
    pthread_mutex_unlock(&extras_lock);
    if (place < MOST_EXTRA_CONTEXTS) return CP_OK;
    return cp_fail(CP_UNSUPPORTED, "cupool serves at most %d contexts beside the primary ones", MOST_EXTRA_CONTEXTS);
}

cp_status cp_adopt_context(int device) {
    void *context;
    int current;
    CP_TRY(CU(CtxGetCurrent, &context));
    if (context == cp_primary_context(device) || !cp_primary_context(device)) return CP_OK;
    /* The runtime's current device is 0 in a thread with no context, and an allocation must not change that. */
    if (!context) return device == 0 ? CU(CtxSetCurrent, cp_primary_context(0)) : CP_OK;
    CP_TRY(CU(CtxGetDevice, &current));
    return current == device ? remember(context, device) : CP_OK;
}

/* Waiting */

static pthread_key_t at_thread_exit;

/* A thread that has ended drives no device. */
static void forget_thread(void *serial) {
    for (int device = 0; device < CP_MAX_DEVICES; device++) {
        unsigned expected = (unsigned)(uintptr_t)serial;
        atomic_compare_exchange_strong(&last_thread[device], &expected, 0);
    }
}

__attribute__((constructor)) static void watch_threads(void) { pthread_key_create(&at_thread_exit, forget_thread); }

void cp_note_allocating_thread(int device) {
    cp_thread_info *thread = cp_this_thread();
    if (!thread->devices) pthread_setspecific(at_thread_exit, (void *)(uintptr_t)thread->serial);
    thread->devices |= cp_bit(device);
    atomic_store_explicit(&last_thread[device], thread->serial, memory_order_relaxed);
    /* The thread's other devices learn of this one too. */
    CP_FOR_EACH_DEVICE (each, thread->devices)
        if (last_thread[each] == thread->serial) last_threads_devices[each] = thread->devices;
}

cp_status cp_find_devices_in_use(int device, uint64_t *devices) {
    uint64_t active;
    CP_TRY(cp_find_active_devices(&active));
    *devices = active;
    CP_FOR_EACH_DEVICE (other, active & ~cp_bit(device)) {
        bool driven_elsewhere = last_thread[other] && last_thread[other] != cp_thread();
        if (driven_elsewhere && !(last_threads_devices[other] & cp_bit(device))) *devices &= ~cp_bit(other);
    }
    return CP_OK;
}

static cp_status wait_for_current_context(void) {
    CP_TRY(cp_check_no_capture());
    return cp_driver_status("cuCtxSynchronize", cp_cu.CtxSynchronize());
}

static cp_status wait_for_device(int device) {
    void *contexts[MOST_EXTRA_CONTEXTS];
    int count = list_extra_contexts(device, contexts);
    for (int i = 0; i < count; i++) {
        CP_TRY(CU(CtxPushCurrent, contexts[i]));
        cp_scope scope = {.outer = cp_primary_context(device), .pushed = true};
        cp_status status = wait_for_current_context();
        cp_leave(&scope);
        CP_TRY(status);
    }
    return wait_for_current_context();
}

cp_status cp_wait_for(uint64_t devices) {
    cp_status status = cp_captures_hold() ? CP_CAPTURING : CP_OK;
    CP_FOR_EACH_DEVICE (device, devices) {
        if (status) break;
        cp_scope scope;
        status = cp_enter(&scope, device);
        if (!status) status = wait_for_device(device);
        cp_leave(&scope);
    }
    cp_captures_let_go();
    return status;
}

static void watch_for_a_while(int device) {
    void *event;
    if (cp_check_no_capture() || cp_cu.EventCreate(&event, CU_EVENT_NO_TIMING)) return;
    bool recorded = cp_cu.CtxRecordEvent(cp_primary_context(device), event) == 0;
    /* The pauses grow by a quarter each, and come to about a second. */
    for (uint64_t pause = 20000; recorded && pause < 200000000 && cp_cu.EventQuery(event); pause += pause / 4)
        cp_pause(pause);
    if (cp_cu.EventDestroy(event)) cp_cu.EventDestroy(event);
}

void cp_wait_briefly_for(uint64_t devices) {
    cp_captures_hold();
    CP_FOR_EACH_DEVICE (device, devices) {
        cp_scope scope;
        if (!cp_enter(&scope, device)) watch_for_a_while(device);
        cp_leave(&scope);
    }
    cp_captures_let_go();
}

cp_status cp_wait_for_devices(void) {
    uint64_t devices;
    CP_TRY(cp_find_active_devices(&devices));
    return cp_device_count() ? cp_wait_for(devices) : CP_OK;
}
