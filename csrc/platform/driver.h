/* The CUDA entry points, from dlopen("libcuda.so.1"). The types are declared here so that no toolkit is needed. */
#pragma once
#include "base.h"

enum {
    CU_INVALID_VALUE = 1,
    CU_OUT_OF_MEMORY = 2,
    CU_NOT_INITIALIZED = 3,
    CU_NOT_READY = 600,
    CU_TOO_MANY_PEERS = 711,
    CU_UNSUPPORTED = 801,
    CU_STREAM_LEGACY_HANDLE = 1,
    CU_STREAM_PER_THREAD_HANDLE = 2,
    CU_STREAM_NO_IMPLICIT_WAITS = 1,
    CU_POINTER_DEVICE_ADDRESS = 3,
    CU_CAPTURE_ACTIVE = 1,
    CU_CAPTURE_MODE_RELAXED = 2,
    CU_ATTRIBUTE_VMM = 102,
    CU_ATTRIBUTE_VMM_RDMA = 110,
    CU_ATTRIBUTE_HOST_NODE = 134,
    CU_EVENT_NO_TIMING = 2,
    CU_ATTACH_GLOBAL = 1,
    CU_HOST_PORTABLE = 1,
    CU_ALLOCATION_PINNED = 1,
    CU_LOCATION_DEVICE = 1,
    CU_LOCATION_HOST_NODE = 3,
    CU_ACCESS_READ_WRITE = 3,
    CU_USER_OBJECT_NO_SYNC = 1,
    CU_USER_OBJECT_MOVE = 1,
};

typedef struct {
    int type, handle_types, location_type, device;
    void *win32;
    unsigned char compression, rdma;
    unsigned short usage;
    unsigned char reserved[4];
} cu_properties;

typedef struct {
    int location_type, device, flags;
} cu_access;

/* Name, the suffix of its symbol, parameters. Streams are passed as integers. */
#define CP_DRIVER_CALLS(X)                                                                                             \
    X(Init, , (unsigned))                                                                                              \
    X(DriverGetVersion, , (int *))                                                                                     \
    X(GetErrorName, , (int, const char **))                                                                            \
    X(DeviceGetCount, , (int *))                                                                                       \
    X(DeviceGetName, , (char *, int, int))                                                                             \
    X(DeviceGetAttribute, , (int *, int, int))                                                                         \
    X(DeviceTotalMem, _v2, (size_t *, int))                                                                            \
    X(DeviceCanAccessPeer, , (int *, int, int))                                                                        \
    X(DevicePrimaryCtxRetain, , (void **, int))                                                                        \
    X(DevicePrimaryCtxGetState, , (int, unsigned *, int *))                                                            \
    X(CtxGetCurrent, , (void **))                                                                                      \
    X(CtxGetDevice, , (int *))                                                                                         \
    X(CtxGetId, , (void *, uint64_t *))                                                                                \
    X(CtxPushCurrent, _v2, (void *))                                                                                   \
    X(CtxPopCurrent, _v2, (void **))                                                                                   \
    X(CtxSetCurrent, , (void *))                                                                                       \
    X(CtxRecordEvent, , (void *, void *))                                                                              \
    X(CtxSynchronize, , (void))                                                                                        \
    X(MemGetInfo, _v2, (size_t *, size_t *))                                                                           \
    X(MemAlloc, _v2, (uint64_t *, size_t))                                                                             \
    X(MemAllocManaged, , (uint64_t *, size_t, unsigned))                                                               \
    X(MemFree, _v2, (uint64_t))                                                                                        \
    X(MemHostAlloc, , (void **, size_t, unsigned))                                                                     \
    X(MemFreeHost, , (void *))                                                                                         \
    X(MemGetAllocationGranularity, , (size_t *, const cu_properties *, int))                                           \
    X(MemAddressReserve, , (uint64_t *, size_t, size_t, uint64_t, uint64_t))                                           \
    X(MemAddressFree, , (uint64_t, size_t))                                                                            \
    X(MemCreate, , (uint64_t *, size_t, const cu_properties *, uint64_t))                                              \
    X(MemRelease, , (uint64_t))                                                                                        \
    X(MemMap, , (uint64_t, size_t, size_t, uint64_t, uint64_t))                                                        \
    X(MemUnmap, , (uint64_t, size_t))                                                                                  \
    X(MemSetAccess, , (uint64_t, size_t, const cu_access *, size_t))                                                   \
    X(PointerGetAttribute, , (void *, int, uint64_t))                                                                  \
    X(MemcpyHtoDAsync, _v2, (uint64_t, const void *, size_t, uintptr_t))                                               \
    X(MemcpyDtoHAsync, _v2, (void *, uint64_t, size_t, uintptr_t))                                                     \
    X(MemcpyDtoDAsync, _v2, (uint64_t, uint64_t, size_t, uintptr_t))                                                   \
    X(StreamCreate, , (uintptr_t *, unsigned))                                                                         \
    X(StreamDestroy, _v2, (uintptr_t))                                                                                 \
    X(StreamSynchronize, , (uintptr_t))                                                                                \
    X(StreamGetFlags, , (uintptr_t, unsigned *))                                                                       \
    X(StreamGetId, , (uintptr_t, uint64_t *))                                                                          \
    X(StreamQuery, , (uintptr_t))                                                                                      \
    X(StreamWaitEvent, , (uintptr_t, void *, unsigned))                                                                \
    X(StreamIsCapturing, , (uintptr_t, int *))                                                                         \
    X(StreamGetCaptureInfo, _v2, (uintptr_t, int *, uint64_t *, void **, const void **, size_t *))                     \
    X(ThreadExchangeStreamCaptureMode, , (int *))                                                                      \
    X(EventCreate, , (void **, unsigned))                                                                              \
    X(EventRecord, , (void *, uintptr_t))                                                                              \
    X(EventQuery, , (void *))                                                                                          \
    X(EventSynchronize, , (void *))                                                                                    \
    X(EventDestroy, _v2, (void *))                                                                                     \
    X(UserObjectCreate, , (void **, void *, void (*)(void *), unsigned, unsigned))                                     \
    X(UserObjectRelease, , (void *, unsigned))                                                                         \
    X(GraphRetainUserObject, , (void *, void *, unsigned, unsigned))

typedef struct {
#define X(name, suffix, parameters) int(*name) parameters;
    CP_DRIVER_CALLS(X)
#undef X
} cp_driver_table;

extern cp_driver_table cp_cu;

/* Calls cuNAME. Its failure becomes a status and a message. */
#define CU(name, ...) cp_driver_status("cu" #name, cp_cu.name(__VA_ARGS__))
cp_status cp_driver_status(const char *call, int result);

/* Nanoseconds, for the statistics. No decision depends on it. */
extern uint64_t (*cp_clock)(void);

/* 0 until the driver has started. */
int cp_device_count(void);
/* As cp_active_devices, for a caller that cannot do with a partial answer. */
cp_status cp_find_active_devices(uint64_t *devices);
/* Retains the device's primary context for the life of the process, which starts it. */
cp_status cp_context_retain(int device);
/* The number that a reset of the primary context changes, or 0 while there is no such context. */
cp_status cp_context_id(int device, uint64_t *id);
/* The device's primary context, or NULL if cupool has not retained it. */
void *cp_primary_context(int device);

/* Until the enclosing block ends, the device's context is current and the thread is in relaxed capture mode. Device -1
 * keeps the context. If that fails, the function returns the status. */
#define CP_ENTER(device)                                                                                               \
    __attribute__((cleanup(cp_leave))) cp_scope scope_ = {0};                                                          \
    CP_TRY(cp_enter(&scope_, device))

typedef struct {
    void *outer;
    int mode;
    bool relaxed, pushed;
} cp_scope;
cp_status cp_enter(cp_scope *scope, int device);
void cp_leave(cp_scope *scope);
