/* The simulator's controls. cupool.sim calls them through ctypes; a C test links the sources and calls them directly.
 *
 * With no call to cusim_configure there is one device of 80 GiB, with data and lazy streams.
 * Device addresses are not host addresses: reach their bytes by copies and memsets.
 */
#ifndef SIM_CONTROL_H
#define SIM_CONTROL_H

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

enum { CUSIM_MAX_DEVICES = 16, CUSIM_MAX_NODES = 16 };
enum { CUSIM_LAZY, CUSIM_EAGER, CUSIM_BUSY };
enum { CUSIM_FREE, CUSIM_OPTIMISTIC, CUSIM_TYPICAL, CUSIM_SLOW, CUSIM_BLOCKING };
enum {
    CUSIM_HOST_WORKS,
    CUSIM_HOST_REFUSED,       /* cuMemCreate fails, as in a container that blocks the NUMA system calls */
    CUSIM_HOST_BAD_KINDS,     /* a copy that names its direction gives wrong bytes to and from the host's chunks */
    CUSIM_HOST_BAD_SEAMS,     /* a copy gives wrong bytes past a seam between the device's chunks and the host's */
    CUSIM_HOST_REFUSED_SEAMS, /* a copy across such a seam fails with INVALID_VALUE */
};
enum { CUSIM_FENCES_COMPLETE, CUSIM_FENCES_PENDING };

struct cusim_options {
    uint64_t capacity;        /* bytes per device */
    uint64_t max_reservation; /* the largest address range granted; 0 for no cap */
    uint64_t address_space;   /* the most that all ranges together may take; 0 for no cap */
    uint64_t host_capacity;   /* bytes for chunks located on the host; 0 for no cap */
    uint64_t max_mappings;    /* cuMemSetAccess runs out of memory past this many, on all devices; 0 for no cap */
    uint64_t context_bytes;   /* the device memory that each active context takes */
    uint64_t host_node_sizes[CUSIM_MAX_NODES]; /* bytes for chunks on each of the first `host_nodes` nodes */
    int host_nodes; /* 0 for a host without NUMA. Otherwise, device d is nearest to node d % host_nodes */
    int devices;
    int peers;          /* the devices can access each other */
    int vmm;            /* the virtual memory calls are supported */
    int data;           /* device memory keeps its bytes; otherwise it is only counted, and reads as zeros */
    int streams;        /* CUSIM_LAZY, CUSIM_EAGER or CUSIM_BUSY */
    int rdma_fails;     /* cuMemSetAccess fails on memory created with the RDMA flag */
    int driver_version; /* such as 12020, after which newer calls are not supported; 0 for 13000 */
    int costs;          /* CUSIM_FREE, or a profile */
    int not_ready;      /* cuMemMap and cuMemSetAccess answer NOT_READY while the device has work queued */
    int host_chunks;    /* CUSIM_HOST_WORKS, or a fault */
    int fresh_fences;   /* with CUSIM_FENCES_PENDING, an event from cuCtxRecordEvent is not ready at its first query */
    unsigned not_peers[CUSIM_MAX_DEVICES]; /* a bit for each device that this one cannot be a peer of */
};

struct cusim_stats {
    uint64_t held[CUSIM_MAX_DEVICES], peak[CUSIM_MAX_DEVICES];
    uint64_t pinned, reserved, waits;
    uint64_t host, host_peak; /* chunks located on the host */
    uint64_t host_by_node[CUSIM_MAX_NODES];
    uint64_t moved; /* bytes of chunks that were mapped again, at another address */
    uint64_t driver_nanoseconds;
    uint64_t active_contexts; /* one bit per device */
    uint64_t streams, events, handles, mappings, allocations, reservations, graphs, user_objects;
};

void cusim_get_options(struct cusim_options *options);
/* Returns a CUresult, as do the other controls that can fail. */
int cusim_configure(const struct cusim_options *options);
void cusim_get_stats(struct cusim_stats *stats);
/* Runs all queued work, and clears counters, peaks, violations and faults. */
void cusim_reset(void);
void cusim_reset_peak(void);
void cusim_drain(void);
int cusim_drain_stream(void *stream);

/* Virtual time in nanoseconds, which never goes back. Only the cost of calls and cusim_advance move it. No lock. */
uint64_t cusim_clock(void);
void cusim_advance(uint64_t nanoseconds);

/* Calls are numbered from 0, and named without their version suffix. The name is NULL past the last. */
const char *cusim_call_name(int call);
uint64_t cusim_call_count(int call);
/* Fails the nth call of that name from now, or of any name if it is NULL.
 * Error 0 means out of memory for a call that allocates, and an unknown error for the rest. */
int cusim_fail(const char *name, uint64_t nth, int forever, int error);
/* Moves the oldest violation into the buffer. Returns 0 when there is none. */
int cusim_take_violation(char *buffer, size_t size);

/* `observer` runs on the calling thread, outside the simulator's lock, whenever a copy to the host is issued whose
 * result cannot be trusted: a kernel has been launched, or data is not kept. NULL removes it. */
void cusim_observe_reads(void (*observer)(size_t bytes));
/* The name of this thread's last call that is not simulated, or NULL. Reading clears it. */
const char *cusim_take_unsupported(void);
/* The size of the last cuMemAlloc from outside a pool for which a device had no room, or 0. Reading clears it. */
uint64_t cusim_take_refused_bytes(void);

/* Does the library work that was launched with `key`, and says how it went. A graph's work may be `replayed`. */
enum cusim_outcome { CUSIM_INTERRUPTED, CUSIM_DONE, CUSIM_FAILED };
typedef void (*cusim_library_server)(uint64_t key, int replayed, enum cusim_outcome *outcome);
/* Makes kernels compute from now on. No device memory may exist yet. Returns 0 or an errno. */
int cusim_start_computing(cusim_library_server server);
/* A CUfunction for a `struct cusim_kernel`. For NULL, one that hands its only argument to the server as the key. */
void *cusim_function(const void *kernel);
/* For the server: reads or writes device memory, with the rights of the work under way. Returns 0 if it may not. */
int cusim_library_copy(uint64_t address, void *buffer, size_t size, int to_device);

/* The stand-in for the CUDA runtime's function of that name, in the ABI of that major version, or NULL. */
void *cusim_runtime_function(const char *name, int major);
/* Overwrites the start of the function at `from` with a jump to `to`. Returns 0 or an errno. */
int cusim_redirect(void *from, size_t size, void *to);

#pragma GCC visibility pop

#endif
