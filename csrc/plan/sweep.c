/* A heap with bins by size, run over the items in time order. */
#include "packers.h"

enum { WORDS = BINS / 64, TRIES = 8 };

/* Ranges tile [0, the last one's end), and no two free ones touch. Range 0 stands for none. */
typedef struct {
    int64_t start, size;
    int32_t below, above, earlier, later;
    bool free;
} Range;

typedef struct {
    Range *ranges; /* ranges[0].below is the topmost */
    int32_t used, spare, bin[BINS];
    uint64_t filled[WORDS];
} Heap;

static void file(Heap *heap, int32_t id) {
    Range *range = &heap->ranges[id];
    int bin = bin_of(range->size);
    range->free = true, range->earlier = 0, range->later = heap->bin[bin];
    heap->ranges[range->later].earlier = heap->bin[bin] = id;
    heap->filled[bin / 64] |= (uint64_t)1 << bin % 64;
}

static void unfile(Heap *heap, int32_t id) {
    Range *range = &heap->ranges[id];
    int bin = bin_of(range->size);
    range->free = false;
    heap->ranges[range->later].earlier = range->earlier;
    *(range->earlier ? &heap->ranges[range->earlier].later : &heap->bin[bin]) = range->later;
    if (!heap->bin[bin]) heap->filled[bin / 64] &= ~((uint64_t)1 << bin % 64);
}

static int32_t insert_above(Heap *heap, int32_t below, int64_t size) {
    Range *ranges = heap->ranges;
    int32_t id = heap->spare ? heap->spare : ++heap->used, above = ranges[below].above;
    if (heap->spare) heap->spare = ranges[id].later;
    ranges[id] =
        (Range){.start = ranges[below].start + ranges[below].size, .size = size, .below = below, .above = above};
    return ranges[below].above = ranges[above].below = id;
}

static void absorb_above(Heap *heap, int32_t id) {
    Range *ranges = heap->ranges;
    int32_t gone = ranges[id].above;
    ranges[id].size += ranges[gone].size;
    ranges[id].above = ranges[gone].above;
    ranges[ranges[id].above].below = id;
    ranges[gone].later = heap->spare;
    heap->spare = gone;
}

static int64_t needed(const Range *range, const Item *item) {
    return round_up(range->start, item->alignment) - range->start + item->size;
}

static int32_t find(const Heap *heap, const Item *item) {
    int least = bin_of(item->size);
    for (int word = least / 64; word < WORDS; word++) {
        uint64_t bits = heap->filled[word] & (word == least / 64 ? ~(uint64_t)0 << least % 64 : ~(uint64_t)0);
        for (; bits; bits &= bits - 1) {
            int32_t id = heap->bin[word * 64 + __builtin_ctzll(bits)];
            for (int tries = 0; id && tries < TRIES; tries++, id = heap->ranges[id].later)
                if (needed(&heap->ranges[id], item) <= heap->ranges[id].size) return id;
        }
    }
    return 0;
}

static int32_t allocate(Heap *heap, const Item *item) {
    int32_t id = find(heap, item), top = heap->ranges[0].below;
    if (!id) id = heap->ranges[top].free ? top : insert_above(heap, top, 0);
    Range *range = &heap->ranges[id];
    if (range->free) unfile(heap, id);
    int64_t size = needed(range, item), rest = range->size - size;
    range->size = size;
    if (rest > 0) file(heap, insert_above(heap, id, rest));
    return id;
}

static void release(Heap *heap, int32_t id) {
    int32_t below = heap->ranges[id].below, above = heap->ranges[id].above;
    if (heap->ranges[above].free) unfile(heap, above), absorb_above(heap, id);
    if (heap->ranges[below].free) unfile(heap, below), absorb_above(heap, id = below);
    file(heap, id);
}

int64_t sweep_pack(Job *job, const Problem *problem, int64_t *offset) {
    Scratch *mark = job->scratch;
    Heap heap = {.ranges = TAKE(job, Range, 2 * (int64_t)problem->count + 2)};
    int32_t *held = TAKE(job, int32_t, problem->count), *ending = problem_by_end(job, problem);
    for (int32_t i = 0; i < problem->count; i++) {
        const Item *item = &problem->items[i];
        while (problem->items[*ending].end <= item->first) release(&heap, held[*ending++]);
        held[i] = allocate(&heap, item);
        offset[i] = round_up(heap.ranges[held[i]].start, item->alignment);
    }
    job_release(job, mark);
    return problem_height(problem, offset);
}
