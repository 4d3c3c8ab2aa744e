/* Lets small uploads read back right while device memory is only counted.
 *
 * A kernel may write anywhere in an allocation that it is given a pointer to, and a pool's allocations are unknown
 * here. So each upload remembers the nearest addresses on either side that have been touched since, and at a read the
 * caller's `is_alone` says whether its allocation lies between them.
 */
#include "uploads.h"

#include "memory.h"

enum { LARGEST_UPLOAD = 1 << 20, MOST_UPLOADS = 4096, MOST_BYTES = 64 << 20 };

struct upload {
    uint64_t start, size;
    uint64_t below, above; /* 0 and UINT64_MAX until something else is touched */
    unsigned char *bytes;
};

static struct upload uploads[MOST_UPLOADS]; /* oldest first; they never overlap */
static size_t count, kept_bytes;
static int (*_Atomic is_alone)(uint64_t address, uint64_t below, uint64_t above);
static _Thread_local bool next_kernel_is_declared;

void cusim_keep_uploads(int (*judge)(uint64_t address, uint64_t below, uint64_t above)) { is_alone = judge; }

/* The caller frees its bytes. */
static struct upload take_out(size_t index) {
    struct upload upload = uploads[index];
    count--;
    memmove(&uploads[index], &uploads[index + 1], (count - index) * sizeof *uploads);
    kept_bytes -= upload.size;
    return upload;
}

void sim_forget_uploads(void) {
    while (count) free(take_out(count - 1).bytes);
}

static void note_neighbour(uint64_t address) {
    for (struct upload *upload = uploads; upload < uploads + count; upload++) {
        if (address < upload->start && address > upload->below) upload->below = address;
        if (address > upload->start && address < upload->above) upload->above = address;
    }
}

/* The index of an upload that overlaps the range, or `count`. */
static size_t find(uint64_t start, uint64_t size) {
    size_t index = 0;
    while (index < count &&
           (uploads[index].start >= start + size || uploads[index].start + uploads[index].size <= start))
        index++;
    return index;
}

static bool is_device_memory(uint64_t address) {
    const struct region *region = sim_region_at(address);
    return region && region->chunk;
}

static void touch(uint64_t address) {
    if (!is_device_memory(address)) return;
    note_neighbour(address);
    size_t index = find(address, 1);
    if (index == count) return;
    /* It may be a table of pointers, as batched routines take. */
    struct upload table = take_out(index);
    for (uint64_t at = 0, word; at + sizeof word <= table.size; at += sizeof word) {
        memcpy(&word, table.bytes + at, sizeof word);
        touch(word);
    }
    free(table.bytes);
}

void cusim_declare_kernel(const uint64_t *addresses, size_t address_count) {
    BARE_LOCK_SCOPE;
    for (size_t i = 0; i < address_count && count; i++) touch(addresses[i]);
    next_kernel_is_declared = true;
}

void sim_uploads_see_kernel(void) {
    if (!next_kernel_is_declared) sim_forget_uploads();
    next_kernel_is_declared = false;
}

static void keep(uint64_t start, const void *source, uint64_t size) {
    while (count == MOST_UPLOADS || kept_bytes + size > MOST_BYTES) free(take_out(0).bytes);
    unsigned char *bytes = malloc(size);
    if (!bytes) return;
    memcpy(bytes, source, size);
    uploads[count++] = (struct upload){.start = start, .size = size, .above = UINT64_MAX, .bytes = bytes};
    kept_bytes += size;
}

void sim_uploads_see_transfer(const struct transfer *transfer) {
    uint64_t start = transfer->to.address, size = sim_extent(transfer, &transfer->to);
    if (!is_alone || !is_device_memory(start)) return;
    for (size_t index = find(start, size); index < count; index = find(start, size)) free(take_out(index).bytes);

    const struct region *source = sim_region_at(transfer->from.address);
    bool from_host = !transfer->fill && (!source || source->type == REGION_PINNED || source->type == REGION_REGISTERED);
    if (from_host && transfer->height == 1 && size <= LARGEST_UPLOAD)
        keep(start, (const void *)(uintptr_t)transfer->from.address, size);
}

/* A copy of the upload that holds all of the range, with a copy of the range's bytes. No bytes if there is none. */
static struct upload look_up(uint64_t start, uint64_t size) {
    BARE_LOCK_SCOPE;
    size_t index = find(start, size);
    if (index == count) return (struct upload){0};
    struct upload found = uploads[index];
    if (start < found.start || start + size > found.start + found.size) return (struct upload){0};
    found.bytes = malloc(size);
    if (found.bytes) memcpy(found.bytes, uploads[index].bytes + (start - found.start), size);
    return found;
}

bool sim_uploads_serve(const struct transfer *read) {
    if (!is_alone || read->height != 1) return false;
    struct upload upload = look_up(read->from.address, read->width);
    if (!upload.bytes) return false;
    bool nothing_touched = !upload.below && upload.above == UINT64_MAX;
    bool untouched = nothing_touched || is_alone(upload.start, upload.below, upload.above);
    if (untouched) memcpy((void *)(uintptr_t)read->to.address, upload.bytes, read->width);
    free(upload.bytes);
    return untouched;
}
