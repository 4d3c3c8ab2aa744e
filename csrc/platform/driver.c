#include "driver.h"

#include <dlfcn.h>
#include <string.h>
#include <time.h>

static uint64_t monotonic_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

cp_driver_table cp_cu;
uint64_t (*cp_clock)(void) = monotonic_clock;
static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool found;
static atomic_int device_count;
static atomic_uint started_in; /* the generation that called cuInit */
static _Atomic(void *) contexts[CP_MAX_DEVICES];

static const char *error_name(int result) {
    const char *name = NULL;
    return cp_cu.GetErrorName(result, &name) || !name ? "an unknown error" : name;
}

cp_status cp_driver_status(const char *call, int result) {
    if (!result) return CP_OK;
    cp_status status = result == CU_OUT_OF_MEMORY ? CP_NO_MEMORY : CP_DRIVER_ERROR;
    return cp_fail(status, "%s failed with %s (%d)", call, error_name(result), result);
}

/* Stands in for an entry point that the driver lacks, so that only what needs it fails. */
static int unsupported(void) { return CU_UNSUPPORTED; }

/* CUDA 13 declares only this later form, which CUDA 12.0 lacks. */
static int (*capture_info_v3)(uintptr_t, int *, uint64_t *, void **, const void **, const void **, size_t *);
static int capture_info(uintptr_t stream, int *status, uint64_t *id, void **graph, const void **nodes, size_t *count) {
    return capture_info_v3(stream, status, id, graph, nodes, NULL, count);
}

static cp_status load(void) {
    static const struct {
        const char *symbol;
        size_t offset;
    } entries[] = {
#define X(name, suffix, parameters) {"cu" #name #suffix, offsetof(cp_driver_table, name)},
        CP_DRIVER_CALLS(X)
#undef X
    };
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return cp_fail(CP_NO_DRIVER, "no CUDA driver was found (%s)", dlerror());
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        void *function = dlsym(library, entries[i].symbol);
        if (!function) function = (void *)unsupported;
        memcpy((char *)&cp_cu + entries[i].offset, &function, sizeof function);
    }
    capture_info_v3 = dlsym(library, "cuStreamGetCaptureInfo_v3");
    if (capture_info_v3) cp_cu.StreamGetCaptureInfo = capture_info;
    /* The simulator's calls take simulated time. */
    uint64_t (*simulated_clock)(void) = dlsym(library, "cusim_clock");
    if (simulated_clock) cp_clock = simulated_clock;
    int version = 0, result = cp_cu.DriverGetVersion(&version);
    if (result ? result == CU_UNSUPPORTED : version < 12000)
        return cp_fail(CP_NO_DRIVER, "the CUDA driver is older than CUDA 12");
    found = true;
    return CP_OK;
}

static cp_status start(void) {
    int count = 0, result = cp_cu.Init(0);
    if (result == CU_NOT_INITIALIZED && cp_generation) return cp_fail_forked(); /* the parent had started CUDA */
    if (!result) result = cp_cu.DeviceGetCount(&count);
    if (result) return cp_fail(CP_NO_DRIVER, "the CUDA driver did not start: %s (%d)", error_name(result), result);
    if (!count) return cp_fail(CP_NO_DRIVER, "the CUDA driver sees no device");
    started_in = cp_generation;
    device_count = CP_MIN(count, CP_MAX_DEVICES);
    return CP_OK;
}

static bool forked(void) { return device_count && started_in != cp_generation; }

cp_status cp_driver_find(void) {
    if (found) return CP_OK;
    CP_LOCK(&start_lock);
    return found ? CP_OK : load();
}

cp_status cp_driver_start(void) {
    if (forked()) return cp_fail_forked();
    CP_TRY(cp_driver_find());
    CP_LOCK(&start_lock);
    return start();
}

int cp_device_count(void) { return forked() ? 0 : device_count; }

cp_status cp_driver_describe(int *version, int *devices) {
    CP_TRY(cp_driver_start());
    *devices = device_count;
    return CU(DriverGetVersion, version);
}

cp_status cp_device_describe(int device, cp_device_info *info) {
    CP_TRY(cp_driver_start());
    if (device < 0 || device >= device_count)
        return cp_fail(CP_BAD_DEVICE, "there is no device %d: the ids are 0 to %d", device, device_count - 1);
    size_t total;
    if (cp_cu.DeviceGetName(info->name, sizeof info->name, device)) strcpy(info->name, "unnamed");
    CP_TRY(CU(DeviceTotalMem, &total, device));
    info->total_bytes = total;
    return CU(DeviceGetAttribute, &info->vmm, CU_ATTRIBUTE_VMM, device);
}

cp_status cp_find_active_devices(uint64_t *devices) {
    int count = device_count;
    *devices = 0;
    if (!found || forked() || (!count && cp_cu.DeviceGetCount(&count))) return CP_OK;
    for (int device = 0; device < CP_MIN(count, CP_MAX_DEVICES); device++) {
        unsigned flags;
        int active;
        CP_TRY(CU(DevicePrimaryCtxGetState, device, &flags, &active));
        *devices |= (uint64_t)(active != 0) << device;
    }
    return CP_OK;
}

uint64_t cp_active_devices(void) {
    uint64_t devices;
    cp_find_active_devices(&devices);
    return devices;
}

int cp_current_device(void) {
    void *context = NULL;
    int device = -1;
    if (!cp_device_count()) return -1;
    if (cp_cu.CtxGetCurrent(&context) || (context && cp_cu.CtxGetDevice(&device))) return CP_UNKNOWN_DEVICE;
    return device < CP_MAX_DEVICES ? device : -1;
}

cp_status cp_context_retain(int device) {
    void *context;
    CP_TRY(CU(DevicePrimaryCtxRetain, &context, device));
    contexts[device] = context;
    return CP_OK;
}

/* Any call on a context that has been reset is undefined, so the device is asked first. */
cp_status cp_context_id(int device, uint64_t *id) {
    unsigned flags;
    int active;
    *id = 0;
    CP_TRY(CU(DevicePrimaryCtxGetState, device, &flags, &active));
    if (!active) return CP_OK;
    if (!contexts[device]) CP_TRY(cp_context_retain(device));
    CP_TRY(CU(CtxGetId, contexts[device], id));
    ++*id; /* the driver may count from 0 */
    return CP_OK;
}

void *cp_primary_context(int device) { return atomic_load_explicit(&contexts[device], memory_order_relaxed); }

cp_status cp_enter(cp_scope *scope, int device) {
    *scope = (cp_scope){.mode = CU_CAPTURE_MODE_RELAXED};
    if (!cp_device_count()) return CP_OK; /* pageable memory needs no driver */
    CP_TRY(CU(ThreadExchangeStreamCaptureMode, &scope->mode));
    scope->relaxed = true;
    if (device < 0) return CP_OK;
    if (!contexts[device]) CP_TRY(cp_context_retain(device));
    CP_TRY(CU(CtxGetCurrent, &scope->outer));
    if (scope->outer == contexts[device]) return CP_OK;
    CP_TRY(CU(CtxPushCurrent, contexts[device]));
    scope->pushed = true;
    return CP_OK;
}

/* There is nobody to report a failure to, so each step gets a second try. A context that will not pop is replaced,
 * or the next allocation would land on its device. */
void cp_leave(cp_scope *scope) {
    void *context;
    if (scope->pushed && cp_cu.CtxPopCurrent(&context) && cp_cu.CtxPopCurrent(&context))
        cp_cu.CtxSetCurrent(scope->outer);
    if (scope->relaxed && cp_cu.ThreadExchangeStreamCaptureMode(&scope->mode))
        cp_cu.ThreadExchangeStreamCaptureMode(&scope->mode);
}
