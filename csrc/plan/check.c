/* What can be said of an input, or of a finished plan, without a search. */
#include "problem.h"

typedef struct {
    const plan_input *input;
    int64_t *arena, *blobs;
} Bounds;

static void measure(Job *job, void *argument) {
    const Bounds *bounds = argument;
    Problem problem = problem_from_input(job, bounds->input);
    if (bounds->arena) *bounds->arena = problem_arena_bound(job, &problem);
    if (!bounds->blobs) return;
    int32_t count;
    const int64_t *floors = problem_blob_floors(job, &problem, &count);
    for (*bounds->blobs = 0; count;) *bounds->blobs += floors[--count];
}

int plan_bounds(const plan_input *input, int64_t *arena, int64_t *blobs) {
    return job_run(0, NULL, measure, &(Bounds){input, arena, blobs});
}

/* A set of integers, as bits. Each bit of a level says that a word of the level below is not empty. */
enum { LEVELS = 6 };
typedef struct {
    uint64_t *level[LEVELS];
} Set;

static void toggle(Set *set, int32_t member) {
    for (int level = 0; level < LEVELS; level++, member /= 64) {
        uint64_t *word = &set->level[level][member / 64], before = *word;
        *word ^= (uint64_t)1 << member % 64;
        if (before && *word) break;
    }
}

static int nearest_bit(uint64_t word, bool above) { return above ? __builtin_ctzll(word) : 63 - __builtin_clzll(word); }

static int32_t neighbour(const Set *set, int32_t at, bool above) {
    for (int level = 0; level < LEVELS; level++, at /= 64) {
        uint64_t bit = (uint64_t)1 << at % 64, word = set->level[level][at / 64] & (above ? -bit ^ bit : bit - 1);
        if (!word) continue;
        at = at / 64 * 64 + nearest_bit(word, above);
        while (level--) at = at * 64 + nearest_bit(set->level[level][at], above);
        return at;
    }
    return NONE;
}

typedef struct {
    const plan_input *input;
    const int64_t *offset;
    int32_t *pair;
} Audit;

/* Until the first clash the live items are disjoint, so a new one can only meet those next to it by offset. */
static void audit(Job *job, void *argument) {
    const Audit *request = argument;
    Problem problem = problem_from_input(job, request->input);
    const Item *items = problem.items;
    int64_t *offset = TAKE(job, int64_t, problem.count);
    for (int32_t i = 0; i < problem.count; i++) offset[i] = request->offset[items[i].row];
    int32_t *by_offset = sorted_indices(job, problem.count, offset), *place = TAKE(job, int32_t, problem.count);
    for (int32_t at = 0; at < problem.count; at++) place[by_offset[at]] = at;
    const int32_t *ending = problem_by_end(job, &problem);
    Set live;
    for (int level = 0; level < LEVELS; level++)
        live.level[level] = TAKE(job, uint64_t, ((int64_t)problem.count >> 6 * (level + 1)) + 1);

    for (int32_t i = 0; i < problem.count; i++) {
        while (items[*ending].end <= items[i].first) toggle(&live, place[*ending++]);
        for (int above = 0; above < 2; above++) {
            int32_t at = neighbour(&live, place[i], above);
            if (at == NONE) continue;
            int32_t other = by_offset[at], low = above ? i : other, high = above ? other : i;
            if (items[low].size <= offset[high] - offset[low]) continue;
            request->pair[0] = items[other].row, request->pair[1] = items[i].row;
            return;
        }
        toggle(&live, place[i]);
    }
}

int plan_find_clash(const plan_input *input, const int64_t *offset, int32_t pair[2]) {
    pair[0] = pair[1] = NONE;
    return job_run(0, NULL, audit, &(Audit){input, offset, pair});
}
