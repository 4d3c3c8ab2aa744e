/* Looking up entry points and error names. These work before cuInit and after a fork, and are never made to fail. */
#include "sim.h"

static CUresult not_simulated(void) { return sim_unsupported("this CUDA driver call"); }

/* Entry points that exist only to refuse by name, whatever their arguments.
 * NVRTC crashes on a driver that has cuInit and no cuGetExportTable. */
/* clang-format off */
#define REFUSED(F) \
    F(cuGetExportTable, ) F(cuIpcOpenEventHandle, ) F(cuLinkCreate, _v2) \
    F(cuMemAllocAsync, ) F(cuModuleGetGlobal, _v2)
#define REFUSE(name, suffix) \
    __attribute__((visibility("default"))) CUresult name##suffix(void) { return sim_unsupported(#name); }
#define REFUSED_ENTRY(name, suffix) {#name, 0, (void (*)(void))name##suffix},
REFUSED(REFUSE)
/* clang-format on */

static const struct entry {
    const char *name;
    int since;
    void (*function)(void);
} entries[] = {
#define CALL(name, suffix, since, ...) {#name, since, (void (*)(void))name##suffix},
#define ALSO(name, suffix, since, ...) {#name, since, (void (*)(void))name##suffix},
#include "calls.inc"
    REFUSED(REFUSED_ENTRY)};

/* Bindings resolve every name up front and give up on a missing one, so each gets something to call. */
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    if (!name || !function) return CUDA_ERROR_INVALID_VALUE;
    void (*found)(void) = (void (*)(void))not_simulated;
    for (const struct entry *entry = entries; entry < entries + sizeof entries / sizeof *entries; entry++)
        if (entry->since <= version && !strcmp(entry->name, name)) found = entry->function;
    /* The variants in which stream 0 is the per-thread stream are not simulated, nor is the newer cuStreamGetCtx. */
    if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM || (version >= 12050 && !strcmp(name, "cuStreamGetCtx")))
        found = (void (*)(void))not_simulated;
    memcpy(function, &found, sizeof found);
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

#define ERROR(name, text) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, text}

static const struct error {
    CUresult code;
    const char *name, *text;
} errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, "the driver is not initialised in this process"),
    ERROR(DEINITIALIZED, "the driver is shutting down"),
    ERROR(NO_DEVICE, "there is no device"),
    ERROR(INVALID_DEVICE, "invalid device"),
    ERROR(INVALID_CONTEXT, "invalid context"),
    ERROR(PEER_ACCESS_UNSUPPORTED, "the devices cannot be peers"),
    ERROR(INVALID_HANDLE, "invalid handle"),
    ERROR(ILLEGAL_STATE, "not possible in the present state"),
    ERROR(NOT_FOUND, "not found"),
    ERROR(NOT_READY, "the work has not finished"),
    ERROR(ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR(PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    ERROR(PEER_ACCESS_NOT_ENABLED, "peer access is not enabled"),
    ERROR(CONTEXT_IS_DESTROYED, "the context is destroyed"),
    ERROR(TOO_MANY_PEERS, "the device has no room for another peer"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
    ERROR(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
    ERROR(LAUNCH_FAILED, "a launch failed"),
    ERROR(NOT_PERMITTED, "not permitted"),
    ERROR(NOT_SUPPORTED, "not supported by cupool's simulator"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture"),
    ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture"),
    ERROR(STREAM_CAPTURE_MERGE, "two captures would merge"),
    ERROR(STREAM_CAPTURE_UNMATCHED, "the capture began on another stream"),
    ERROR(STREAM_CAPTURE_UNJOINED, "the capture has work that was not joined"),
    ERROR(STREAM_CAPTURE_ISOLATION, "a dependency would cross the capture's boundary"),
    ERROR(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing stream"),
    ERROR(CAPTURED_EVENT, "the event was last recorded in a capture"),
    ERROR(STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
    ERROR(UNKNOWN, "unknown error"),
};

static const struct error *find_error(CUresult code) {
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (errors[i].code == code) return &errors[i];
    return NULL;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
    const struct error *error = find_error(code);
    *name = error ? error->name : NULL;
    return error ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    const struct error *error = find_error(code);
    *text = error ? error->text : NULL;
    return error ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
