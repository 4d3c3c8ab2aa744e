#include "backing.h"

#include "../platform/devices.h"
#include "../platform/system.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ATTEMPTS = 3 };

/* A driver call whose time is counted. It gives the driver's own result. */
#define TIMED(name, ...) (start_timing(backing), stop_timing(backing, cp_cu.name(__VA_ARGS__)))
#define CU_TIMED(name, ...) cp_driver_status("cu" #name, TIMED(name, __VA_ARGS__))

static void start_timing(cp_backing *backing) { backing->nanoseconds -= cp_clock(); }

static int stop_timing(cp_backing *backing, int result) {
    backing->nanoseconds += cp_clock();
    return result;
}

static uint64_t *held_at(cp_backing *backing, bool on_host) { return on_host ? &backing->host_held : &backing->held; }

static void add_chunk(cp_backing *backing, cp_chunk *chunk, uint64_t address) {
    chunk->extent.address = address;
    cp_tree_insert(&backing->chunks, CP_BY_ADDRESS, &chunk->extent);
    backing->chunk_count++;
}

static void remove_chunk(cp_backing *backing, cp_chunk *chunk) {
    cp_tree_remove(&backing->chunks, CP_BY_ADDRESS, &chunk->extent);
    backing->chunk_count--;
}

/* Choosing */

/* Lists the devices that can use this one's memory, and tells whether that goes both ways for all of them. */
static cp_status find_peers(cp_backing *backing, bool *all_peers) {
    *all_peers = true;
    for (int other = 0; other < cp_device_count(); other++) {
        if (other == backing->device) continue;
        int reads_us, is_read;
        CP_TRY(CU(DeviceCanAccessPeer, &reads_us, other, backing->device));
        CP_TRY(CU(DeviceCanAccessPeer, &is_read, backing->device, other));
        if (reads_us) backing->peers |= cp_bit(other);
        if (!reads_us || !is_read) *all_peers = false;
    }
    return CP_OK;
}

cp_status cp_backing_open(cp_backing *backing, cp_backend kind, int device) {
    *backing = (cp_backing){.kind = kind, .device = device, .page = 2 * CP_MIB, .may_fall_back = kind == CP_AUTO};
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
    bool all_peers;
    CP_TRY(find_peers(backing, &all_peers));
    /* CuPy's plain copy between devices that are not peers works only on cuMemAlloc memory. */
    backing->kind = kind == CP_VMM || (info.vmm && all_peers) ? CP_VMM : CP_MALLOC;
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

static void free_entries(cp_deferred *entry) {
    for (cp_deferred *next; entry; entry = next) {
        next = entry->next;
        free(entry);
    }
}

void cp_backing_destroy(cp_backing *backing) {
    while (backing->chunks) {
        cp_chunk *chunk = (cp_chunk *)backing->chunks;
        remove_chunk(backing, chunk);
        free(chunk);
    }
    free_entries(backing->deferred_unmaps);
    free_entries(backing->spare);
}

/* Plain chunks */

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
    if (backing->kind != CP_PAGEABLE) return CU_TIMED(MemFree, base);
    return munmap((void *)(uintptr_t)base, size) ? cp_fail(CP_NO_HOST_MEMORY, "munmap failed") : CP_OK;
}

static cp_status obtain_aligned(cp_backing *backing, uint64_t size, uint64_t *base) {
    CP_TRY(obtain(backing, size, base));
    if (*base % CP_ALIGNMENT == 0) return CP_OK;
    CP_TRY(give_back(backing, *base, size)); /* the driver promises only 256 */
    return obtain(backing, size + CP_ALIGNMENT, base);
}

cp_status cp_backing_allocate(cp_backing *backing, uint64_t size, uint64_t *address) {
    cp_chunk *chunk = cp_new(sizeof *chunk);
    cp_status status = chunk ? obtain_aligned(backing, size, &chunk->base) : CP_NO_HOST_MEMORY;
    if (status) {
        free(chunk);
        return status;
    }
    *address = cp_round_up(chunk->base, CP_ALIGNMENT);
    chunk->extent.size = size;
    add_chunk(backing, chunk, *address);
    backing->held += size;
    backing->mappings++;
    return CP_OK;
}

/* Addresses */

cp_status cp_backing_reserve(cp_backing *backing, uint64_t least, uint64_t wish, uint64_t *address, uint64_t *size) {
    least = cp_round_up(least, backing->page);
    /* Under RLIMIT_AS the program needs the rest for its host memory. Jetson and WSL refuse large ranges anyway. */
    for (wish = CP_MIN(wish, cp_addresses_left() / 8);; wish /= 4) {
        *size = CP_MAX(least, cp_round_up(wish, backing->page));
        cp_status status = CU_TIMED(MemAddressReserve, address, *size, backing->page, 0, 0);
        if (!status) backing->reserved += *size;
        if (!status || *size == least) return status;
    }
}

cp_status cp_backing_unreserve(cp_backing *backing, uint64_t address, uint64_t size) {
    CP_TRY(CU_TIMED(MemAddressFree, address, size));
    backing->reserved -= size;
    return CP_OK;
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

static cp_status map(cp_backing *backing, const cp_chunk *chunk, uint64_t address) {
    int result, attempt = 0;
    do result = TIMED(MemMap, address, chunk->extent.size, 0, chunk->handle, 0);
    while (worth_retrying(backing, result, ++attempt));
    backing->mappings += result == 0;
    return mapping_status("cuMemMap", result);
}

static int set_access(cp_backing *backing, const cp_chunk *chunk, uint64_t address, uint64_t devices) {
    cu_access access[CP_MAX_DEVICES + 1];
    size_t count = 0;
    CP_FOR_EACH_DEVICE (device, devices)
        access[count++] = (cu_access){CU_LOCATION_DEVICE, device, CU_ACCESS_READ_WRITE};
    /* Libraries that are told that a pointer is host memory read it with the CPU. */
    if (chunk->on_host) access[count++] = (cu_access){CU_LOCATION_HOST_NODE, backing->host_node, CU_ACCESS_READ_WRITE};
    int result, attempt = 0;
    do result = TIMED(MemSetAccess, address, chunk->extent.size, access, count);
    while (worth_retrying(backing, result, ++attempt));
    return result;
}

static void grant_each(cp_backing *backing, const cp_chunk *chunk, uint64_t address, uint64_t peers) {
    CP_FOR_EACH_DEVICE (peer, peers) {
        int result = set_access(backing, chunk, address, cp_bit(peer));
        if (result) backing->refused_peers |= cp_bit(peer);
        if (result == CU_TOO_MANY_PEERS) backing->peers &= ~cp_bit(peer);
    }
}

/* Every peer gets access, because one can start to read a block without any call to the pool. A peer that is refused
 * does not fail the allocation. A device has room for only eight, so at first the active ones go ahead. */
static cp_status grant(cp_backing *backing, const cp_chunk *chunk, uint64_t address) {
    uint64_t own = cp_bit(backing->device), peers = backing->peers;
    bool together = peers && (backing->proven || __builtin_popcountll(peers) <= 8);
    if (together && set_access(backing, chunk, address, own | peers) == 0) return CP_OK;
    CP_TRY(mapping_status("cuMemSetAccess", set_access(backing, chunk, address, own)));
    uint64_t active = peers ? cp_active_devices() : 0;
    grant_each(backing, chunk, address, peers & active);
    grant_each(backing, chunk, address, peers & ~active);
    return CP_OK;
}

/* Sets aside the records, so that deferring cannot fail. */
static cp_status prepare_to_defer(cp_backing *backing, size_t count) {
    for (cp_deferred **link = &backing->spare; count; link = &(*link)->next, count--) {
        if (!*link) *link = cp_new(sizeof **link);
        if (!*link) return CP_NO_HOST_MEMORY;
    }
    return CP_OK;
}

static void defer(cp_backing *backing, const cp_chunk *chunk, uint64_t address, bool owns_handle) {
    cp_deferred *entry = backing->spare;
    backing->spare = entry->next;
    *entry = (cp_deferred){address, chunk->extent.size, chunk->handle, owns_handle, chunk->on_host, NULL, NULL};
    *(backing->deferred_unmaps ? &backing->last_deferred->next : &backing->deferred_unmaps) = entry;
    backing->last_deferred = entry;
    backing->deferred_count++;
}

static cp_status create(cp_backing *backing, cp_chunk *chunk, uint64_t address) {
    cu_properties on_host = {
        .type = CU_ALLOCATION_PINNED, .location_type = CU_LOCATION_HOST_NODE, .device = backing->host_node};
    CP_TRY(
        CU_TIMED(MemCreate, &chunk->handle, chunk->extent.size, chunk->on_host ? &on_host : &backing->properties, 0));
    *held_at(backing, chunk->on_host) += chunk->extent.size;
    cp_status status = map(backing, chunk, address);
    bool mapped = !status;
    if (mapped) status = grant(backing, chunk, address);
    if (status) defer(backing, chunk, mapped ? address : 0, true);
    return status;
}

cp_status cp_backing_create(cp_backing *backing, uint64_t address, uint64_t size, bool on_host) {
    CP_TRY(prepare_to_defer(backing, 1));
    cp_chunk *chunk = cp_new(sizeof *chunk);
    if (!chunk) return CP_NO_HOST_MEMORY;
    chunk->extent.size = size;
    chunk->on_host = on_host;
    cp_status status = create(backing, chunk, address);
    if (status) {
        free(chunk);
        return status;
    }
    add_chunk(backing, chunk, address);
    backing->proven = true;
    return CP_OK;
}

static void leave_old_place(cp_backing *backing, cp_chunk *chunk, uint64_t address) {
    defer(backing, chunk, chunk->extent.address, false);
    remove_chunk(backing, chunk);
    add_chunk(backing, chunk, address);
}

cp_status cp_backing_move(cp_backing *backing, cp_chunk *chunk, uint64_t address) {
    CP_TRY(prepare_to_defer(backing, 1));
    CP_TRY(map(backing, chunk, address));
    cp_status status = grant(backing, chunk, address);
    if (status)
        defer(backing, chunk, address, false);
    else
        leave_old_place(backing, chunk, address);
    return status;
}

/* Swapping. The addresses have no memory for a moment, so the way back is tried more than once. */

static void unmap_firmly(cp_backing *backing, uint64_t address, uint64_t size) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++)
        if (TIMED(MemUnmap, address, size) == 0) return;
}

static cp_status attach(cp_backing *backing, const cp_chunk *chunk, uint64_t address) {
    CP_TRY(map(backing, chunk, address));
    cp_status status = grant(backing, chunk, address);
    if (status) unmap_firmly(backing, address, chunk->extent.size);
    return status;
}

static cp_status swap_mappings(cp_backing *backing, const cp_chunk *old, const cp_chunk *pieces, uint64_t offset) {
    CP_TRY(CU_TIMED(MemUnmap, old->extent.address, old->extent.size));
    for (const cp_chunk *piece = pieces; piece; piece = piece->next) {
        cp_status status = attach(backing, piece, piece->extent.address + offset);
        if (!status) continue;
        for (const cp_chunk *done = pieces; done != piece; done = done->next)
            unmap_firmly(backing, done->extent.address + offset, done->extent.size);
        for (int attempt = 0; attempt < ATTEMPTS; attempt++)
            if (attach(backing, old, old->extent.address) == CP_OK) return status;
        return cp_fail(CP_DRIVER_ERROR, "the driver keeps refusing to map memory, so the arrays at %#llx are lost",
                       (unsigned long long)old->extent.address);
    }
    return CP_OK;
}

cp_status cp_backing_swap(cp_backing *backing, cp_chunk *old, cp_chunk *pieces, uint64_t offset) {
    size_t count = 1;
    for (const cp_chunk *piece = pieces; piece; piece = piece->next) count++;
    CP_TRY(prepare_to_defer(backing, count));
    CP_TRY(swap_mappings(backing, old, pieces, offset));
    defer(backing, old, 0, true);
    remove_chunk(backing, old);
    free(old);
    for (cp_chunk *piece = pieces; piece; piece = piece->next)
        leave_old_place(backing, piece, piece->extent.address + offset);
    return CP_OK;
}

/* Releasing */

/* The handle goes first, which is legal while mapped: whichever call fails, the chunk is still whole. */
cp_status cp_backing_release(cp_backing *backing, cp_chunk *chunk) {
    if (chunk->handle) CP_TRY(CU_TIMED(MemRelease, chunk->handle));
    chunk->handle = 0;
    if (!chunk->base) CP_TRY(CU_TIMED(MemUnmap, chunk->extent.address, chunk->extent.size));
    if (chunk->base && !backing->lost) CP_TRY(give_back(backing, chunk->base, chunk->extent.size));
    *held_at(backing, chunk->on_host) -= chunk->extent.size;
    remove_chunk(backing, chunk);
    free(chunk);
    return CP_OK;
}

cp_status cp_backing_undo(cp_backing *backing, cp_deferred *previous, cp_span **stale) {
    cp_deferred **link = previous ? &previous->next : &backing->deferred_unmaps, *entry = *link;
    if (entry->address) CP_TRY(CU_TIMED(MemUnmap, entry->address, entry->size));
    entry->address = 0;
    if (entry->owns_handle) {
        CP_TRY(CU_TIMED(MemRelease, entry->handle));
        *held_at(backing, entry->on_host) -= entry->size;
    }
    *stale = entry->stale;
    *link = entry->next;
    if (backing->last_deferred == entry) backing->last_deferred = previous;
    backing->deferred_count--;
    free(entry);
    return CP_OK;
}
