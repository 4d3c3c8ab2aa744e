#include "backing.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT 512
#define MOST_ADDRESSES (CP_MIB << 20) /* in one reservation */

static cp_status make_room(cp_chunks *list) {
    if (list->count < list->room) return CP_OK;
    size_t room = CP_MAX(64, 2 * list->room);
    cp_chunk *items = cp_new(room * sizeof *items);
    if (!items) return CP_NO_HOST_MEMORY;
    if (list->count) memcpy(items, list->items, list->count * sizeof *items);
    free(list->items);
    *list = (cp_chunks){items, list->count, room};
    return CP_OK;
}

size_t cp_backing_find(const cp_backing *backing, uint64_t address) {
    size_t low = 0, high = backing->chunks.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (backing->chunks.items[middle].address < address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void insert(cp_backing *backing, cp_chunk chunk) {
    size_t index = cp_backing_find(backing, chunk.address);
    cp_chunk *place = &backing->chunks.items[index];
    memmove(place + 1, place, (backing->chunks.count++ - index) * sizeof chunk);
    *place = chunk;
}

static void erase(cp_backing *backing, size_t index) {
    cp_chunk *place = &backing->chunks.items[index];
    memmove(place, place + 1, (--backing->chunks.count - index) * sizeof *place);
}

/* Choosing */

/* Lists who gets access to each mapping, and tells whether any two devices can be peers. */
static cp_status find_peers(cp_backing *backing, int device, bool *all_peers) {
    backing->access[backing->devices++] = (cu_access){CU_LOCATION_DEVICE, device, CU_ACCESS_READ_WRITE};
    *all_peers = true;
    for (int reader = 0; reader < cp_device_count(); reader++) {
        for (int owner = 0; owner < cp_device_count(); owner++) {
            int able;
            if (reader == owner) continue;
            CP_TRY(CU(DeviceCanAccessPeer, &able, reader, owner));
            if (!able) *all_peers = false;
            if (able && owner == device)
                backing->access[backing->devices++] = (cu_access){CU_LOCATION_DEVICE, reader, CU_ACCESS_READ_WRITE};
        }
    }
    return CP_OK;
}

cp_status cp_backing_open(cp_backing *backing, cp_backend kind, int device) {
    *backing = (cp_backing){.kind = kind, .granule = 2 * CP_MIB, .may_fall_back = kind == CP_AUTO};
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
    CP_TRY(find_peers(backing, device, &all_peers));
    /* CuPy's plain copy between devices that are not peers works only on cuMemAlloc memory. */
    backing->kind = kind == CP_VMM || (info.vmm && all_peers) ? CP_VMM : CP_MALLOC;
    if (backing->kind == CP_MALLOC) return CP_OK;
    int rdma;
    size_t granule;
    CP_TRY(CU(DeviceGetAttribute, &rdma, CU_ATTRIBUTE_VMM_RDMA, device));
    backing->properties = (cu_properties){
        .type = CU_ALLOCATION_PINNED, .location_type = CU_LOCATION_DEVICE, .device = device, .rdma = rdma != 0};
    CP_TRY(CU(MemGetAllocationGranularity, &granule, &backing->properties, 0));
    backing->granule = cp_round_up(backing->granule, granule);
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

void cp_backing_destroy(cp_backing *backing) {
    free(backing->chunks.items);
    free(backing->debris.items);
}

/* Plain chunks */

static cp_status obtain(cp_backend kind, uint64_t size, uint64_t *base) {
    void *memory;
    if (kind == CP_MANAGED) return CU(MemAllocManaged, base, size, CU_ATTACH_GLOBAL);
    if (!cp_is_host(kind)) return CU(MemAlloc, base, size);
    if (kind == CP_PINNED) CP_TRY(CU(MemHostAlloc, &memory, size, CU_HOST_PORTABLE));
    if (kind == CP_PAGEABLE) memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return cp_fail(CP_NO_MEMORY, "the system has no memory left");
    *base = (uintptr_t)memory;
    return CP_OK;
}

static cp_status give_back(cp_backend kind, uint64_t base, uint64_t size) {
    if (kind == CP_PINNED) return CU(MemFreeHost, (void *)(uintptr_t)base);
    if (kind != CP_PAGEABLE) return CU(MemFree, base);
    return munmap((void *)(uintptr_t)base, size) ? cp_fail(CP_NO_HOST_MEMORY, "munmap failed") : CP_OK;
}

cp_status cp_backing_allocate(cp_backing *backing, uint64_t size, uint64_t *address) {
    uint64_t base;
    CP_TRY(make_room(&backing->chunks));
    CP_TRY(obtain(backing->kind, size, &base));
    if (base % ALIGNMENT) { /* the driver promises only 256 */
        CP_TRY(give_back(backing->kind, base, size));
        CP_TRY(obtain(backing->kind, size + ALIGNMENT, &base));
    }
    *address = cp_round_up(base, ALIGNMENT);
    insert(backing, (cp_chunk){.address = *address, .size = size, .base = base});
    backing->held += size;
    backing->mappings++;
    return CP_OK;
}

/* Virtual chunks */

cp_status cp_backing_reserve(cp_backing *backing, uint64_t least, uint64_t *address, uint64_t *size) {
    least = cp_round_up(least, backing->granule);
    for (uint64_t wish = CP_MIN(16 * backing->total, MOST_ADDRESSES);; wish /= 4) { /* WSL has few addresses */
        *size = CP_MAX(least, cp_round_up(wish, backing->granule));
        cp_status status = CU(MemAddressReserve, address, *size, backing->granule, 0, 0);
        if (!status || *size == least) return status;
    }
}

cp_status cp_backing_unreserve(uint64_t address, uint64_t size) { return CU(MemAddressFree, address, size); }

/* A peer that is refused access does not fail the allocation. */
static cp_status grant(const cp_backing *backing, uint64_t address, uint64_t size) {
    if (backing->devices > 1 && !cp_cu.MemSetAccess(address, size, backing->access, backing->devices)) return CP_OK;
    CP_TRY(CU(MemSetAccess, address, size, backing->access, 1));
    for (size_t peer = 1; peer < backing->devices; peer++) cp_cu.MemSetAccess(address, size, &backing->access[peer], 1);
    return CP_OK;
}

cp_status cp_backing_map(cp_backing *backing, uint64_t address, uint64_t size, uint64_t from, bool *spoiled) {
    *spoiled = false;
    CP_TRY(make_room(&backing->chunks));
    CP_TRY(make_room(&backing->debris));
    size_t index = cp_backing_find(backing, from);
    uint64_t handle = from ? backing->chunks.items[index].handle : 0;
    if (!from) {
        CP_TRY(CU(MemCreate, &handle, size, &backing->properties, 0));
        backing->held += size;
    }
    cp_chunk debris = {.size = size, .handle = from ? 0 : handle};
    cp_status status = CU(MemMap, address, size, 0, handle, 0);
    if (!status) {
        backing->mappings++;
        status = grant(backing, address, size);
        *spoiled = status != CP_OK;
        debris.address = address;
    }
    if (!status) {
        if (from) erase(backing, index);
        insert(backing, (cp_chunk){.address = address, .size = size, .handle = handle});
        debris = (cp_chunk){.address = from, .size = size};
        backing->proven = true;
    }
    if (debris.address || debris.handle) backing->debris.items[backing->debris.count++] = debris;
    return status;
}

/* The handle goes first, which is legal while mapped: whichever call fails, the chunk is still whole. */
cp_status cp_backing_release(cp_backing *backing, size_t index) {
    cp_chunk *chunk = &backing->chunks.items[index];
    if (chunk->handle) CP_TRY(CU(MemRelease, chunk->handle));
    chunk->handle = 0;
    if (!chunk->base) CP_TRY(CU(MemUnmap, chunk->address, chunk->size));
    if (chunk->base && !backing->lost) CP_TRY(give_back(backing->kind, chunk->base, chunk->size));
    backing->held -= chunk->size;
    erase(backing, index);
    return CP_OK;
}

cp_status cp_backing_clear_debris(cp_backing *backing) {
    for (; backing->debris.count; backing->debris.count--) {
        cp_chunk *debris = &backing->debris.items[backing->debris.count - 1];
        if (debris->address) CP_TRY(CU(MemUnmap, debris->address, debris->size));
        debris->address = 0;
        if (!debris->handle) continue;
        CP_TRY(CU(MemRelease, debris->handle));
        backing->held -= debris->size;
    }
    return CP_OK;
}
