/* The books: physical bytes per device, device address space, and the region at each address. */
#include "memory.h"
#include "compute.h"

#include <sys/mman.h>
#include <unistd.h>

#define HOST_ADDRESS_END ((uint64_t)1 << 48)

struct span sim_device_addresses = {.start = HOST_ADDRESS_END, .size = (uint64_t)1 << 48};

static struct span *spaces, *regions;
static uint64_t cursor = HOST_ADDRESS_END;
static uint64_t managed[CUSIM_MAX_DEVICES]; /* part of `held`, but evicted to make room for anything else */

static void charge(int device, uint64_t size) {
    sim_stats.held[device] += size;
    if (sim_stats.held[device] > sim_stats.peak[device]) sim_stats.peak[device] = sim_stats.held[device];
}

static uint64_t room(uint64_t capacity, uint64_t used) { return used < capacity ? capacity - used : 0; }

/* What the device's contexts leave of its memory. */
static uint64_t usable_bytes(int device) {
    uint64_t left = sim_options.capacity;
    if (!sim_options.context_bytes) return left;
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        if (context->id && sim_device_of(context) == device) left = room(left, sim_options.context_bytes);
    return left;
}

uint64_t sim_free_bytes(int device) { return room(usable_bytes(device), sim_stats.held[device]); }

bool sim_has_room(int device, uint64_t size) {
    return size <= room(usable_bytes(device), sim_stats.held[device] - managed[device]);
}

void *sim_host_pages(uint64_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static struct chunk *new_chunk(int device, uint64_t size) {
    static uint64_t next_page;
    struct chunk *chunk = malloc(sizeof *chunk);
    if (!chunk) return NULL;
    *chunk = (struct chunk){.size = size, .references = 1, .device = device, .first_page = next_page, .file = -1};
    next_page += size / PAGE;
    return chunk;
}

struct chunk *sim_new_chunk(int device, uint64_t size) {
    struct chunk *chunk = sim_has_room(device, size) ? new_chunk(device, size) : NULL;
    if (chunk) charge(device, size);
    return chunk;
}

struct chunk *sim_new_host_chunk(int device, int node, uint64_t size) {
    uint64_t capacity = sim_options.host_capacity ? sim_options.host_capacity : sim_device_addresses.size;
    if (size > room(capacity, sim_stats.host)) return NULL;
    if (sim_options.host_nodes && size > room(sim_options.host_node_sizes[node], sim_stats.host_by_node[node]))
        return NULL;
    struct chunk *chunk = new_chunk(device, size);
    if (!chunk) return NULL;
    chunk->on_host = true;
    chunk->node = node;
    sim_stats.host_by_node[node] += size;
    sim_stats.host += size;
    if (sim_stats.host > sim_stats.host_peak) sim_stats.host_peak = sim_stats.host;
    return chunk;
}

struct chunk *sim_new_imported_chunk(int device, uint64_t size, unsigned char *bytes) {
    struct chunk *chunk = new_chunk(device, size);
    if (!chunk) return NULL;
    chunk->imported = true;
    chunk->bytes = bytes;
    return chunk;
}

void sim_drop_chunk(struct chunk *chunk) {
    if (--chunk->references) return;
    if (chunk->on_host) {
        sim_stats.host_by_node[chunk->node] -= chunk->size;
        sim_stats.host -= chunk->size;
    } else if (!chunk->imported) {
        sim_stats.held[chunk->device] -= chunk->size;
    }
    if (chunk->handle) sim_close(KIND_CHUNK, chunk->handle);
    if (chunk->file >= 0) close(chunk->file);
    if (chunk->bytes) munmap(chunk->bytes, chunk->size);
    free(chunk);
}

unsigned char *sim_chunk_bytes(struct chunk *chunk) {
    if (!chunk->bytes) chunk->bytes = sim_computing ? sim_shareable_pages(chunk->size) : sim_host_pages(chunk->size);
    return chunk->bytes;
}

bool sim_is_host_range(uint64_t start, uint64_t size) {
    if (!start || start >= HOST_ADDRESS_END || size >= HOST_ADDRESS_END - start) return false;
    return start + size <= sim_device_addresses.start || start >= span_end(&sim_device_addresses);
}

void sim_move_device_addresses(uint64_t start, uint64_t size) {
    sim_device_addresses = (struct span){.start = start, .size = size};
    cursor = start;
}

static uint64_t first_gap(uint64_t from, uint64_t size, uint64_t alignment) {
    uint64_t end = span_end(&sim_device_addresses);
    for (;;) {
        from = round_up(from, alignment);
        if (from > end || size > end - from) return 0;
        struct span *taken = sim_tree_overlap(spaces, from, size);
        if (!taken) return from;
        from = span_end(taken);
    }
}

/* Next fit, so that consecutive allocations are adjacent, as they often are on hardware. */
bool sim_claim_space(struct space *space, uint64_t size, uint64_t alignment, uint64_t hint) {
    uint64_t start = first_gap(sim_is_device_address(hint) ? hint : cursor, size, alignment);
    if (!start) start = first_gap(sim_device_addresses.start, size, alignment);
    if (!start) return false;
    space->span = (struct span){.start = start, .size = size};
    space->id = sim_new_id();
    sim_tree_insert(&spaces, &space->span);
    cursor = start + size;
    return true;
}

void sim_release_space(struct space *space) {
    sim_tree_remove(&spaces, &space->span);
    if (cursor == span_end(&space->span)) cursor = space->span.start;
}

struct space *sim_space_at(uint64_t address) { return (struct space *)sim_tree_overlap(spaces, address, 1); }

struct region *sim_new_region(enum region_type type, uint64_t start, uint64_t size, int device, struct chunk *chunk) {
    struct region *region = malloc(sizeof *region);
    if (!region) return NULL;
    *region = (struct region){
        .span = {.start = start, .size = size}, .type = type, .id = sim_new_id(), .device = device, .chunk = chunk};
    if (type == REGION_MAPPED) {
        if (chunk->mapped_at && chunk->mapped_at != start) sim_stats.moved += size;
        chunk->mapped_at = start;
        chunk->mappings++;
        region->reservation_id = sim_space_at(start)->id;
    }
    if (type != REGION_MAPPED) region->context = sim_top_context();
    sim_tree_insert(&regions, &region->span);
    ++*(type == REGION_MAPPED ? &sim_stats.mappings : &sim_stats.allocations);
    if (chunk) {
        chunk->references++;
    } else if (type == REGION_MANAGED) {
        managed[device] += size;
        charge(device, size);
    } else {
        sim_stats.pinned += size;
    }
    return region;
}

void sim_drop_region(struct region *region) {
    sim_tree_remove(&regions, &region->span);
    --*(region->type == REGION_MAPPED ? &sim_stats.mappings : &sim_stats.allocations);
    if (region->type == REGION_MAPPED) {
        sim_unlink_peers(region->device, sim_peers_of(region));
        region->chunk->mappings--;
    }
    if (region->chunk) {
        sim_hide(&region->span);
        sim_drop_chunk(region->chunk);
    } else if (region->type == REGION_MANAGED) {
        managed[region->device] -= region->span.size;
        sim_stats.held[region->device] -= region->span.size;
    } else {
        sim_stats.pinned -= region->span.size;
    }
    free(region);
}

struct region *sim_region_in(uint64_t start, uint64_t size) {
    return (struct region *)sim_tree_overlap(regions, start, size);
}
