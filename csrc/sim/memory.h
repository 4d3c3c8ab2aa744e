/* Physical memory and what is at each address.
 *
 * Device addresses lie above every host address and are never dereferenced: a region translates them to the bytes of
 * a chunk. So a reservation of any size costs nothing, one chunk can appear at several addresses, and a chunk takes
 * host memory only once it is written. Pinned and managed regions are host memory at their own address.
 * Kernels that compute do dereference them, which window.c arranges.
 */
#ifndef SIM_MEMORY_H
#define SIM_MEMORY_H

#include "sim.h"
#include "tree.h"

enum { CPU_BIT = 1 << CUSIM_MAX_DEVICES };

struct chunk {
    uint64_t size;
    uint64_t first_page;    /* physical pages are numbered, and no number is given twice */
    unsigned char *bytes;   /* NULL reads as zeros */
    unsigned references;    /* its regions, and `handle_references` */
    int device;             /* for a chunk on the host, the creating thread's device */
    int node;               /* for a chunk on the host */
    int file;               /* holds the bytes once another process may open them, and is -1 until then */
    bool on_host, imported; /* an imported chunk is another process's, and takes no room here */

    /* The rest is for a chunk from cuMemCreate. Its handle keeps its value for as long as the chunk is mapped. */
    uintptr_t handle;
    unsigned handle_references, mappings;
    uint64_t mapped_at; /* the address that it took last */
    CUmemAllocationProp properties;
};

/* A piece of device address space: a reservation, or the pages behind cuMemAlloc. */
struct space {
    struct span span;
    bool reservation;
    uint64_t id;
};

struct region {
    struct span span;
    enum region_type {
        REGION_ALLOCATED,
        REGION_MAPPED,
        REGION_MANAGED,
        REGION_PINNED,
        REGION_REGISTERED,
        REGION_IMPORTED
    } type;
    uint64_t id;
    int device;
    CUcontext context;         /* NULL for a mapping, which belongs to none */
    struct chunk *chunk;       /* a reference; NULL for host memory */
    uint64_t offset;           /* of span.start in the chunk */
    bool sync_memops;          /* a synchronous copy or memset here waits, even within the device */
    struct pages *pages;       /* ALLOCATED only */
    uint64_t reservation_id;   /* this and the rest are for MAPPED only */
    unsigned readers, writers; /* one bit per device, and CPU_BIT */
    bool has_page_tables;      /* from its first cuMemSetAccess on */
};

/* ---- memory.c */

extern struct span sim_device_addresses;

static inline bool sim_is_device_address(uint64_t address) {
    return address - sim_device_addresses.start < sim_device_addresses.size;
}
bool sim_is_host_range(uint64_t start, uint64_t size);
/* Only while none is in use. */
void sim_move_device_addresses(uint64_t start, uint64_t size);

/* NULL when the device is full. */
struct chunk *sim_new_chunk(int device, uint64_t size);
/* NULL when the node is full, or the host's capacity is reached. */
struct chunk *sim_new_host_chunk(int device, int node, uint64_t size);
/* It takes over `bytes`. */
struct chunk *sim_new_imported_chunk(int device, uint64_t size, unsigned char *bytes);
void sim_drop_chunk(struct chunk *chunk);
/* The chunk's bytes, made on first use; NULL if the host has no room. */
unsigned char *sim_chunk_bytes(struct chunk *chunk);
void *sim_host_pages(uint64_t size);
uint64_t sim_free_bytes(int device);
/* Managed memory does not count, since it would be evicted. */
bool sim_has_room(int device, uint64_t size);

bool sim_claim_space(struct space *space, uint64_t size, uint64_t alignment, uint64_t hint);
void sim_release_space(struct space *space);
struct space *sim_space_at(uint64_t address);

struct region *sim_new_region(enum region_type type, uint64_t start, uint64_t size, int device, struct chunk *chunk);
void sim_drop_region(struct region *region);
/* The last region that overlaps the range, or NULL. */
struct region *sim_region_in(uint64_t start, uint64_t size);
static inline struct region *sim_region_at(uint64_t address) { return sim_region_in(address, 1); }
/* These two walk all regions, downwards. */
static inline struct region *sim_region_before(uint64_t address) { return address ? sim_region_in(0, address) : NULL; }
static inline struct region *sim_last_region(void) { return sim_region_before(UINT64_MAX); }

/* The number of the physical page behind an address in a mapping. Aliases have it in common. */
static inline uint64_t sim_physical_page(const struct region *region, uint64_t address) {
    return region->chunk->first_page + (address - region->span.start) / PAGE;
}

/* The devices, other than its own, that a device mapping is open to. */
static inline unsigned sim_peers_of(const struct region *region) {
    return region->chunk->on_host ? 0 : region->readers & ~(1u << region->device);
}

/* ---- pages.c */

/* A new region for cuMemAlloc, or NULL when the device is full. */
struct region *sim_allocate(int device, uint64_t size);
/* Gives up such a region's place, before it is dropped. */
void sim_leave_pages(const struct region *region);

/* ---- allocate.c */

/* Frees a region that is no mapping, with its pages and addresses. */
void sim_release_region(struct region *region);
/* What a context's end does to its memory. */
void sim_destroy_memory(CUcontext context);

#endif
