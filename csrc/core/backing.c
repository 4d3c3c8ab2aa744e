#include "backing.h"

#include "../platform/devices.h"
#include "../platform/system.h"
#include "heap.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ATTEMPTS = 3, MOST_PEERS = 8 };

/* A driver call whose time is counted. It gives the driver's own result. */
#define TIMED(name, ...) (start_timing(backing), stop_timing(backing, cp_cu.name(__VA_ARGS__)))
#define CU_TIMED(name, ...) cp_driver_status("cu" #name, TIMED(name, __VA_ARGS__))

static void start_timing(cp_backing *backing) { backing->nanoseconds -= cp_clock(); }

static int stop_timing(cp_backing *backing, int result) {
    backing->nanoseconds += cp_clock();
    return result;
}

/* Choosing */

/* Lists the devices that can use this one's memory, and tells whether all others can be given virtual memory too. */
static cp_status find_peers(cp_backing *backing, bool *reaches_all) {
    *reaches_all = cp_device_count() - 1 <= MOST_PEERS;
    for (int other = 0; other < cp_device_count(); other++) {
        if (other == backing->device) continue;
        int reads_us, is_read;
        CP_TRY(CU(DeviceCanAccessPeer, &reads_us, other, backing->device));
        CP_TRY(CU(DeviceCanAccessPeer, &is_read, backing->device, other));
        if (reads_us) backing->peers |= cp_bit(other);
        if (!reads_us || !is_read) *reaches_all = false;
    }
    return CP_OK;
}

cp_status cp_backing_open(cp_backing *backing, cp_backend kind, int device) {
    *backing = (cp_backing){.kind = kind, .device = device, .page = CP_PAGE, .may_fall_back = kind == CP_AUTO};
    if (cp_is_host(kind)) {
        backing->total = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
        return CP_OK;
    }
    cp_device_info info;
    CP_TRY(cp_device_describe(device, &info));
    backing->total = info.total_bytes;
    if (kind == CP_MALLOC || kind == CP_MANAGED) return CP_OK;
    if (kind == CP_VMM && !info.vmm)
        return cp_fail(CP_DRIVER_ERROR, "device %d has no virtual memory management; use backend='malloc'", device);
    bool reaches_all;
    CP_TRY(find_peers(backing, &reaches_all));
    /* CuPy's plain copy between devices that are not peers works only on cuMemAlloc memory. */
    backing->kind = kind == CP_VMM || (info.vmm && reaches_all) ? CP_VMM : CP_MALLOC;
    if (backing->kind == CP_MALLOC) return CP_OK;
    int rdma;
    size_t granularity;
    CP_TRY(CU(DeviceGetAttribute, &rdma, CU_ATTRIBUTE_VMM_RDMA, device));
    backing->properties = (cu_properties){
        .type = CU_ALLOCATION_PINNED, .location_type = CU_LOCATION_DEVICE, .device = device, .rdma = rdma != 0};
    CP_TRY(CU(MemGetAllocationGranularity, &granularity, &backing->properties, 0));
    backing->page = cp_round_up(backing->page, granularity);
    return CP_OK;
}

bool cp_backing_fall_back(cp_backing *backing) {
    if (backing->kind != CP_VMM || backing->proven) return false;
    if (backing->properties.rdma)
        backing->properties.rdma = 0; /* WSL claims to support the flag, then refuses access to the memory */
    else if (backing->may_fall_back)
        backing->kind = CP_MALLOC;
    else
        return false;
    return true;
}

uint64_t cp_backing_device_free(cp_backing *backing) {
    size_t available, total;
    return backing->kind != CP_VMM || TIMED(MemGetInfo, &available, &total) ? UINT64_MAX : available;
}

void cp_backing_destroy(cp_backing *backing) {
    while (backing->chunks) cp_backing_discard(backing, cp_chunk_from(backing, 0));
    for (cp_mapping *mapping = backing->discarded_mappings, *next; mapping; mapping = next) {
        next = mapping->next;
        free(mapping);
    }
    for (cp_chunk *chunk = backing->discarded_chunks, *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
}

/* Addresses */

cp_status cp_backing_reserve(cp_backing *backing, uint64_t least, uint64_t wish, uint64_t *address, uint64_t *size) {
    least = cp_round_up(least, backing->page);
    /* Under RLIMIT_AS the program needs the rest for its host memory. Jetson and WSL refuse large ranges anyway. */
    for (wish = CP_MIN(wish, cp_addresses_left() / 8);; wish /= 4) {
        *size = CP_MAX(least, cp_round_up(wish, backing->page));
        cp_status status = CU_TIMED(MemAddressReserve, address, *size, backing->page, 0, 0);
        if (!status || *size == least) return status;
    }
}

cp_status cp_backing_unreserve(cp_backing *backing, uint64_t address, uint64_t size) {
    CP_TRY(cp_backing_flush(backing));
    return CU_TIMED(MemAddressFree, address, size);
}

/* Making chunks */

static uint64_t *held_by(cp_backing *backing, const cp_chunk *chunk) {
    return cp_is_on_host(chunk) ? &backing->host_held : &backing->held;
}

static cp_status obtain(cp_backing *backing, uint64_t size, uint64_t *base) {
    void *memory;
    if (backing->kind == CP_MANAGED) return CU_TIMED(MemAllocManaged, base, size, CU_ATTACH_GLOBAL);
    if (!cp_is_host(backing->kind)) return CU_TIMED(MemAlloc, base, size);
    if (backing->kind == CP_PINNED)
        CP_TRY(CU_TIMED(MemHostAlloc, &memory, size, CU_HOST_PORTABLE));
    else
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return cp_fail(CP_NO_MEMORY, "the system has no memory left");
    *base = (uintptr_t)memory;
    return CP_OK;
}

static cp_status give_back(cp_backing *backing, uint64_t base, uint64_t size) {
    if (backing->kind == CP_PINNED) return CU_TIMED(MemFreeHost, (void *)(uintptr_t)base);
    if (backing->kind == CP_PAGEABLE)
        return munmap((void *)(uintptr_t)base, size) ? cp_fail(CP_NO_HOST_MEMORY, "munmap failed") : CP_OK;
    int result = TIMED(MemFree, base);
    return result == CU_INVALID_VALUE ? CP_OK : cp_driver_status("cuMemFree", result); /* it went with its context */
}

static cp_status obtain_aligned(cp_backing *backing, cp_chunk *chunk) {
    CP_TRY(obtain(backing, chunk->size, &chunk->base));
    if (chunk->base % CP_ALIGNMENT == 0) return CP_OK;
    CP_TRY(give_back(backing, chunk->base, chunk->size)); /* the driver promises only 256 */
    return obtain(backing, chunk->size + CP_ALIGNMENT, &chunk->base);
}

static cp_status create(cp_backing *backing, cp_chunk *chunk) {
    cu_properties on_host = {
        .type = CU_ALLOCATION_PINNED, .location_type = CU_LOCATION_HOST_NODE, .device = chunk->node};
    backing->typical_microseconds += CP_CREATE_COST;
    return CU_TIMED(MemCreate, &chunk->handle, chunk->size, cp_is_on_host(chunk) ? &on_host : &backing->properties, 0);
}

static cp_status make_chunk(cp_backing *backing, cp_status (*make)(cp_backing *, cp_chunk *), uint64_t size, int node,
                            cp_chunk **result) {
    cp_chunk *chunk = cp_new(sizeof *chunk);
    if (!chunk) return CP_NO_HOST_MEMORY;
    chunk->size = size;
    chunk->node = node;
    cp_status status = make(backing, chunk);
    if (status) {
        free(chunk);
        return status;
    }
    *held_by(backing, chunk) += size;
    backing->peak_held = CP_MAX(backing->peak_held, backing->held);
    *result = chunk;
    return CP_OK;
}

cp_status cp_backing_allocate(cp_backing *backing, uint64_t size, cp_chunk **chunk) {
    CP_TRY(make_chunk(backing, obtain_aligned, size, CP_ON_DEVICE, chunk));
    cp_backing_set_home(backing, *chunk, cp_round_up((*chunk)->base, CP_ALIGNMENT));
    backing->mappings++;
    return CP_OK;
}

cp_status cp_backing_create(cp_backing *backing, uint64_t size, int node, cp_chunk **chunk) {
    return make_chunk(backing, create, size, node, chunk);
}

cp_status cp_backing_try(cp_backing *backing, uint64_t size) {
    cp_chunk *chunk;
    CP_TRY(cp_backing_create(backing, size, CP_ON_DEVICE, &chunk));
    cp_backing_discard(backing, chunk);
    return cp_backing_flush(backing);
}

void cp_backing_set_home(cp_backing *backing, cp_chunk *chunk, uint64_t address) {
    chunk->address = address;
    cp_tree_insert(&backing->chunks, &chunk->by_address, address, 0);
}

/* Mapping */

/* WSL answers NOT_READY while the GPU is busy, and also when memory has run out. */
static bool worth_retrying(const cp_backing *backing, int result, int attempt) {
    return result == CU_NOT_READY && attempt < ATTEMPTS && cp_wait_for(cp_bit(backing->device)) == CP_OK;
}

static cp_status mapping_status(const char *call, int result) {
    cp_status status = cp_driver_status(call, result);
    return result == CU_NOT_READY ? CP_NO_MEMORY : status;
}

static cp_status map(cp_backing *backing, cp_mapping *mapping) {
    int result, attempt = 0;
    do result = TIMED(MemMap, mapping->address, mapping->chunk->size, 0, mapping->chunk->handle, 0);
    while (worth_retrying(backing, result, ++attempt));
    CP_TRY(mapping_status("cuMemMap", result));
    backing->mappings++;
    backing->typical_microseconds += CP_MAP_COST;
    mapping->state = CP_NO_ACCESS;
    return CP_OK;
}

static int set_access(cp_backing *backing, const cp_mapping *mapping, uint64_t devices) {
    const cp_chunk *chunk = mapping->chunk;
    cu_access access[CP_MAX_DEVICES + 1];
    size_t count = 0;
    CP_FOR_EACH_DEVICE (device, devices)
        access[count++] = (cu_access){CU_LOCATION_DEVICE, device, CU_ACCESS_READ_WRITE};
    /* Libraries that are told that a pointer is host memory read it with the CPU. */
    if (cp_is_on_host(chunk)) access[count++] = (cu_access){CU_LOCATION_HOST_NODE, chunk->node, CU_ACCESS_READ_WRITE};
    int result, attempt = 0;
    do result = TIMED(MemSetAccess, mapping->address, chunk->size, access, count);
    while (worth_retrying(backing, result, ++attempt));
    return result;
}

static cp_status grant_each(cp_backing *backing, const cp_mapping *mapping, uint64_t devices) {
    CP_FOR_EACH_DEVICE (device, devices) {
        int result = set_access(backing, mapping, cp_bit(device));
        if (result != CU_TOO_MANY_PEERS) CP_TRY(mapping_status("cuMemSetAccess", result));
        if (result) backing->refused_peers |= cp_bit(device);
    }
    return CP_OK;
}

/* Every peer gets access, because one can start to read a block without any call to the pool. Only a user who asks for
 * this backend by name can have more peers than the driver allows. Then the active ones go first. */
static cp_status grant(cp_backing *backing, const cp_mapping *mapping) {
    uint64_t devices = cp_bit(backing->device) | (backing->peers & ~backing->refused_peers);
    if (backing->may_fall_back || cp_device_count() - 1 <= MOST_PEERS || backing->proven)
        return mapping_status("cuMemSetAccess", set_access(backing, mapping, devices));
    uint64_t active = cp_active_devices();
    CP_TRY(grant_each(backing, mapping, devices & active));
    return grant_each(backing, mapping, devices & ~active);
}

static cp_status make_usable(cp_backing *backing, cp_mapping *mapping) {
    if (mapping->state == CP_NOT_MAPPED) CP_TRY(map(backing, mapping));
    if (mapping->state == CP_NO_ACCESS) CP_TRY(grant(backing, mapping));
    mapping->state = CP_USABLE;
    backing->proven = true;
    return CP_OK;
}

static void add_mapping(cp_chunk *chunk, uint64_t address, cp_mapping *mapping) {
    *mapping = (cp_mapping){.address = address, .chunk = chunk, .next = chunk->mappings};
    chunk->mappings = mapping;
}

cp_status cp_backing_map(cp_backing *backing, cp_chunk *chunk, uint64_t address, cp_mapping **result) {
    CP_TRY(cp_backing_flush(backing));
    cp_mapping *mapping = cp_new(sizeof *mapping);
    if (!mapping) return CP_NO_HOST_MEMORY;
    add_mapping(chunk, address, mapping);
    cp_status status = make_usable(backing, mapping);
    if (status)
        cp_backing_discard_mapping(backing, mapping);
    else
        *result = mapping;
    return status;
}

void cp_backing_owe(cp_backing *backing, cp_chunk *chunk, uint64_t address, cp_mapping *mapping) {
    add_mapping(chunk, address, mapping);
    backing->needs_repair = true;
}

static cp_status unmap(cp_backing *backing, cp_mapping *mapping) {
    if (mapping->state == CP_NOT_MAPPED) return CP_OK;
    CP_TRY(CU_TIMED(MemUnmap, mapping->address, mapping->chunk->size));
    backing->typical_microseconds += CP_UNMAP_COST;
    mapping->state = CP_NOT_MAPPED;
    return CP_OK;
}

cp_status cp_backing_unmap(cp_backing *backing, cp_chunk *chunk) {
    backing->needs_repair = true;
    for (cp_mapping *mapping = chunk->mappings; mapping; mapping = mapping->next) CP_TRY(unmap(backing, mapping));
    return CP_OK;
}

static cp_status fail_unmapped(const cp_mapping *mapping) {
    char cause[CP_MESSAGE_BYTES];
    cp_save_error(cause);
    return cp_fail(CP_UNMAPPED,
                   "the driver refused to map memory back at %#llx (%s). The data is kept, but the arrays there cannot "
                   "be used until the driver agrees. cupool keeps trying",
                   (unsigned long long)mapping->address, cause);
}

cp_status cp_backing_repair(cp_backing *backing) {
    if (!backing->needs_repair) return CP_OK;
    CP_FOR_EACH_CHUNK (chunk, backing) {
        for (cp_mapping *mapping = chunk->mappings; mapping; mapping = mapping->next) {
            for (int attempt = 0; attempt < ATTEMPTS && mapping->state != CP_USABLE; attempt++)
                make_usable(backing, mapping);
            if (mapping->state != CP_USABLE) return fail_unmapped(mapping);
        }
    }
    backing->needs_repair = false;
    return CP_OK;
}

/* Discarding */

void cp_backing_discard_mapping(cp_backing *backing, cp_mapping *mapping) {
    cp_mapping **link = &mapping->chunk->mappings;
    while (*link != mapping) link = &(*link)->next;
    *link = mapping->next;
    mapping->next = backing->discarded_mappings;
    backing->discarded_mappings = mapping;
}

void cp_backing_discard(cp_backing *backing, cp_chunk *chunk) {
    while (chunk->mappings) cp_backing_discard_mapping(backing, chunk->mappings);
    if (chunk->address) cp_tree_remove(&backing->chunks, &chunk->by_address);
    chunk->next = backing->discarded_chunks;
    backing->discarded_chunks = chunk;
}

static cp_status release(cp_backing *backing, const cp_chunk *chunk) {
    if (chunk->base) return backing->lost ? CP_OK : give_back(backing, chunk->base, chunk->size);
    backing->typical_microseconds += CP_RELEASE_COST;
    return CU_TIMED(MemRelease, chunk->handle);
}

cp_status cp_backing_flush(cp_backing *backing) {
    while (backing->discarded_mappings) {
        cp_mapping *mapping = backing->discarded_mappings;
        CP_TRY(unmap(backing, mapping));
        backing->discarded_mappings = mapping->next;
        free(mapping);
    }
    while (backing->discarded_chunks) {
        cp_chunk *chunk = backing->discarded_chunks;
        CP_TRY(release(backing, chunk));
        *held_by(backing, chunk) -= chunk->size;
        backing->discarded_chunks = chunk->next;
        free(chunk);
    }
    return CP_OK;
}
