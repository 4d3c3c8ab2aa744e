/* The driver, the devices and the open captures, as Python reaches them through cffi. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    CP_OK,
    CP_NOT_CACHED,    /* the caller asked for cached memory only, and there is none */
    CP_CAPTURING,     /* an open capture forbids waiting for the GPU */
    CP_NOT_INSTALLED, /* the C interface has no pool to allocate from */
    CP_UNSUPPORTED,   /* the backend or the driver cannot do this */
    CP_NO_MEMORY,
    CP_TOO_LARGE, /* no amount of making room could help */
    CP_UNMAPPED,  /* live memory lost its mapping, and the driver has not given it back yet */
    CP_NO_HOST_MEMORY,
    CP_NO_DRIVER,
    CP_DRIVER_ERROR,
    CP_FORKED,
    CP_CONTEXT_LOST,
    CP_BAD_DEVICE,
    CP_BAD_POINTER
} cp_status;

typedef struct {
    char name[128];
    uint64_t total_bytes;
    int vmm;
} cp_device_info;

/* Why this thread's last call failed. */
const char *cp_error(void);
/* For tests: fail the nth host allocation from now (0: none), and all later ones too if `forever`. */
void cp_fail_host_allocation(long nth, bool forever);
/* For tests: read /proc and /sys under this folder, which the caller keeps alive. NULL ends that. */
void cp_set_system_root(const char *folder);

/* Finds the driver without starting it, so that the process may still fork. */
cp_status cp_driver_find(void);
cp_status cp_driver_start(void);
cp_status cp_driver_describe(int *version, int *devices);
cp_status cp_device_describe(int device, cp_device_info *info);
/* The device of this thread's context; -1 if it has none, and CP_UNKNOWN_DEVICE if the driver will not say. */
int cp_current_device(void);
/* Bit d is set if device d has a primary context. Starts nothing. */
uint64_t cp_active_devices(void);
/* Waits for every active device, unless a stream is known to be capturing. */
cp_status cp_wait_for_devices(void);
