#include "problem.h"

Problem problem_from_input(Job *job, const plan_input *input) {
    Problem problem = {.items = TAKE(job, Item, input->count)};
    Scratch *mark = job->scratch;
    int32_t *starts = TAKE(job, int32_t, input->count), count = 0;
    for (int32_t row = 0; row < input->count; row++)
        if (input->size[row] && input->lower[row] < input->upper[row]) starts[count++] = row;
    sort_by(job, starts, count, input->lower);
    int64_t *upper = TAKE(job, int64_t, count);
    for (int32_t i = 0; i < count; i++) upper[i] = input->upper[starts[i]];
    int32_t *ends = sorted_indices(job, count, upper);

    /* A section closes at the first end that follows a start. */
    for (int32_t ended = 0; ended < count; ended++) {
        int32_t before = problem.count;
        for (; problem.count < count && input->lower[starts[problem.count]] < upper[ends[ended]]; problem.count++) {
            int32_t row = starts[problem.count];
            problem.items[problem.count] = (Item){problem.sections, 0, row, input->size[row], input->alignment[row]};
        }
        problem.sections += problem.count > before;
        problem.items[ends[ended]].end = problem.sections;
    }
    /* A buffer that lives for no time meets no other, but still has to lie inside the arena. */
    for (int32_t row = 0; row < input->count; row++) {
        if (!input->size[row] || input->lower[row] < input->upper[row]) continue;
        int32_t own = problem.sections++;
        problem.items[problem.count++] = (Item){own, own + 1, row, input->size[row], input->alignment[row]};
    }
    job_release(job, mark);
    return problem;
}

Problem problem_subset(Job *job, const Problem *problem, const int32_t *chosen, int32_t count) {
    int64_t *lower = TAKE(job, int64_t, 4 * count), *upper = lower + count, *size = upper + count;
    int64_t *alignment = size + count;
    for (int32_t i = 0; i < count; i++) {
        const Item *item = &problem->items[chosen[i]];
        lower[i] = item->first, upper[i] = item->end, size[i] = item->size, alignment[i] = item->alignment;
    }
    Problem subset = problem_from_input(job, &(plan_input){count, lower, upper, size, alignment});
    for (int32_t i = 0; i < count; i++) subset.items[i].row = chosen[subset.items[i].row];
    return subset;
}

static int64_t *padded_loads(Job *job, const Problem *problem, int64_t grain) {
    int64_t *load = TAKE(job, int64_t, problem->sections + 1);
    for (const Item *item = problem->items; item < problem->items + problem->count; item++) {
        int64_t size = round_up(item->size, grain);
        load[item->first] += size;
        load[item->end] -= size;
    }
    for (int32_t s = 1; s <= problem->sections; s++) load[s] += load[s - 1];
    return load;
}

int64_t *problem_loads(Job *job, const Problem *problem) { return padded_loads(job, problem, 1); }

int64_t *problem_peaks(Job *job, const Problem *problem, const int64_t *value) {
    int64_t *peak = TAKE(job, int64_t, problem->count);
    Scratch *mark = job->scratch;
    int32_t leaves = problem->sections;
    int64_t *tree = TAKE(job, int64_t, 2 * leaves);
    memcpy(tree + leaves, value, (size_t)leaves * sizeof *tree);
    for (int32_t node = leaves - 1; node > 0; node--) tree[node] = MAX(tree[2 * node], tree[2 * node + 1]);
    for (int32_t i = 0; i < problem->count; i++) {
        for (int32_t l = problem->items[i].first + leaves, r = problem->items[i].end + leaves; l < r; l /= 2, r /= 2) {
            if (l & 1) peak[i] = MAX(peak[i], tree[l]), l++;
            if (r & 1) r--, peak[i] = MAX(peak[i], tree[r]);
        }
    }
    job_release(job, mark);
    return peak;
}

int32_t *problem_by_end(Job *job, const Problem *problem) {
    int32_t *order = TAKE(job, int32_t, problem->count);
    Scratch *mark = job->scratch;
    int32_t *start = TAKE(job, int32_t, problem->sections + 1);
    for (int32_t i = 0; i < problem->count; i++) start[problem->items[i].end]++;
    for (int32_t s = 1; s <= problem->sections; s++) start[s] += start[s - 1];
    for (int32_t i = 0; i < problem->count; i++) order[start[problem->items[i].end - 1]++] = i;
    job_release(job, mark);
    return order;
}

int64_t problem_height(const Problem *problem, const int64_t *offset) {
    int64_t height = 0;
    for (int32_t i = 0; i < problem->count; i++) height = MAX(height, offset[i] + problem->items[i].size);
    return height;
}

int64_t problem_grain(const Problem *problem) {
    int64_t grain = problem->count ? problem->items[0].alignment : 1;
    for (int32_t i = 1; i < problem->count && grain > 1; i++)
        grain = common_divisor(problem->items[i].alignment, grain);
    return grain;
}

static int32_t fullest(const Problem *problem, const int64_t *load) {
    int32_t section = 0;
    for (int32_t s = 1; s < problem->sections; s++)
        if (load[s] > load[section]) section = s;
    return section;
}

/* In any section, every buffer but the topmost takes its size rounded up to the grain. */
int64_t problem_arena_bound(Job *job, const Problem *problem) {
    Scratch *mark = job->scratch;
    int64_t grain = problem_grain(problem), *load = problem_loads(job, problem), bound = load[fullest(problem, load)];
    if (grain > 1) {
        load = padded_loads(job, problem, grain);
        int32_t section = fullest(problem, load);
        int64_t padding = 0;
        for (const Item *item = problem->items; item < problem->items + problem->count; item++)
            if (item->first <= section && section < item->end)
                padding = MAX(padding, round_up(item->size, grain) - item->size);
        bound = MAX(bound, load[section] - padding);
    }
    job_release(job, mark);
    return bound;
}

/* Add the items from the largest down. The one that first makes k alive at once is the k-th floor.
 * Each node holds the most alive in any section below it, less that figure of its parent. */
int64_t *problem_blob_floors(Job *job, const Problem *problem, int32_t *count) {
    int64_t *floors = TAKE(job, int64_t, problem->count + 1);
    Scratch *mark = job->scratch;
    int64_t *key = TAKE(job, int64_t, problem->count);
    for (int32_t i = 0; i < problem->count; i++) key[i] = -problem->items[i].size;
    int32_t *order = sorted_indices(job, problem->count, key), leaves = 1;
    while (leaves < problem->sections + 2) leaves *= 2;
    int32_t *tree = TAKE(job, int32_t, 2 * leaves);
    Stretch *lives = TAKE(job, Stretch, problem->count); /* gathered first, so that their cache misses overlap */
    for (int32_t i = 0; i < problem->count; i++)
        lives[i] = (Stretch){problem->items[order[i]].first, problem->items[order[i]].end};
    *count = 0;
    for (int32_t i = 0; i < problem->count; i++) {
        for (int32_t l = lives[i].first + leaves, r = lives[i].end + 1 + leaves; l > 1; l /= 2, r /= 2) {
            if (r - l > 1 && l / 2 != r / 2) tree[l ^ 1] += !(l & 1), tree[r ^ 1] += r & 1;
            int32_t lifted = 0;
            for (int32_t node = l;; node = r) {
                int32_t most = MAX(tree[node], tree[node ^ 1]);
                tree[node] -= most, tree[node ^ 1] -= most, tree[node / 2] += most;
                lifted |= most;
                if (node / 2 == r / 2) break;
            }
            if (!lifted && l / 2 == r / 2) break;
        }
        if (tree[1] > *count) floors[(*count)++] = problem->items[order[i]].size;
    }
    job_release(job, mark);
    return floors;
}
