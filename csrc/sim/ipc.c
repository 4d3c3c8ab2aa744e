/* Legacy IPC: another process on the simulator can open memory from cuMemAlloc, and then sees the same bytes.
 *
 * Taking a handle moves the allocation's pages into a file in memory, which the other process finds under /proc.
 * Each process has its own streams, so the two must order their work as they would on hardware.
 */
#include "compute.h"
#include "memory.h"
#include "work.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct memory_handle {
    uint64_t process, id, start, size; /* of the allocation */
    uint64_t offset, file_size;        /* where it lies in the file */
    uint64_t descriptor, inode;        /* the inode tells the file from a later one with the same descriptor */
};

_Static_assert(sizeof(struct memory_handle) == sizeof(CUipcMemHandle), "it fills CUDA's handle");

/* The addresses of memory that was opened. */
struct import {
    struct space space;
    uint64_t process, id;
    unsigned opens;
};

static unsigned char *map_file(int file, uint64_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static uint64_t inode_of(int file) {
    struct stat status;
    return fstat(file, &status) ? 0 : status.st_ino;
}

static CUresult move_into_file(const struct region *region) {
    struct chunk *chunk = region->chunk;
    int file = memfd_create("cupool simulated GPU", MFD_CLOEXEC);
    if (file < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    unsigned char *bytes = ftruncate(file, (off_t)chunk->size) ? NULL : map_file(file, chunk->size);
    if (!bytes) {
        close(file);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (chunk->bytes) {
        memcpy(bytes, chunk->bytes, chunk->size);
        munmap(chunk->bytes, chunk->size);
        sim_hide(&sim_space_at(region->span.start)->span);
    }
    chunk->bytes = bytes;
    chunk->file = file;
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER(cuIpcGetMemHandle);
    const struct region *region = sim_region_at(address);
    REQUIRE_VALUE(region && region->type == REGION_ALLOCATED, "legacy IPC needs cuMemAlloc memory, and %#llx is not",
                  address);
    if (region->chunk->file < 0) TRY(move_into_file(region));
    struct memory_handle made = {.process = (uint64_t)getpid(),
                                 .id = region->id,
                                 .start = region->span.start,
                                 .size = region->span.size,
                                 .offset = region->offset,
                                 .file_size = region->chunk->size,
                                 .descriptor = (uint64_t)region->chunk->file,
                                 .inode = inode_of(region->chunk->file)};
    memcpy(handle, &made, sizeof made);
    return CUDA_SUCCESS;
}

static struct import *import_of(const struct region *region) {
    return (struct import *)sim_space_at(region->span.start);
}

static struct region *find_opened(const struct memory_handle *handle, CUcontext context) {
    for (struct region *region = sim_last_region(); region; region = sim_region_before(region->span.start)) {
        if (region->type != REGION_IMPORTED || region->context != context) continue;
        if (import_of(region)->process == handle->process && import_of(region)->id == handle->id) return region;
    }
    return NULL;
}

/* NULL if the other process has ended, or has freed the pages. */
static unsigned char *map_exported(const struct memory_handle *handle) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)handle->process, (int)handle->descriptor);
    if (stat(path, &status) || status.st_ino != handle->inode || (uint64_t)status.st_size != handle->file_size)
        return NULL;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return NULL;
    unsigned char *bytes = map_file(file, handle->file_size);
    close(file);
    return bytes;
}

static CUresult open_memory(const struct memory_handle *handle, int device, struct region **region) {
    unsigned char *bytes = map_exported(handle);
    REQUIRE(bytes, CUDA_ERROR_INVALID_HANDLE, "the handle is not that of live memory in another process");
    struct chunk *chunk = sim_new_imported_chunk(device, handle->file_size, bytes);
    if (!chunk) {
        munmap(bytes, handle->file_size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    struct import *import = calloc(1, sizeof *import);
    if (import && sim_claim_space(&import->space, chunk->size, PAGE, 0)) {
        *region =
            sim_new_region(REGION_IMPORTED, import->space.span.start + handle->offset, handle->size, device, chunk);
        if (!*region) sim_release_space(&import->space);
    }
    sim_drop_chunk(chunk);
    if (!*region) {
        free(import);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*region)->offset = handle->offset;
    import->process = handle->process;
    import->id = handle->id;
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle given, unsigned flags) {
    ENTER(cuIpcOpenMemHandle);
    CUcontext context;
    TRY(sim_need_context(&context));
    REQUIRE_VALUE(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "%#x has unknown flags", flags);
    struct memory_handle handle;
    memcpy(&handle, &given, sizeof handle);
    REQUIRE(handle.process != (uint64_t)getpid(), CUDA_ERROR_INVALID_CONTEXT, "a process cannot open its own handle");
    struct region *region = find_opened(&handle, context);
    if (!region) TRY(open_memory(&handle, sim_device_of(context), &region));
    import_of(region)->opens++;
    *address = region->span.start;
    return CUDA_SUCCESS;
}

/* It does not wait. Work that is still queued on the memory is reported when it runs. */
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(cuIpcCloseMemHandle);
    struct region *region = sim_region_at(address);
    REQUIRE_VALUE(region && region->type == REGION_IMPORTED && region->span.start == address,
                  "%#llx did not come from cuIpcOpenMemHandle, or is closed", address);
    if (!--import_of(region)->opens) sim_release_region(region);
    return CUDA_SUCCESS;
}
