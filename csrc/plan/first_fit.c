/* First fit without a conflict graph. A binary tree over the sections keeps, at each node, the addresses taken as a
 * sorted list of merged runs. Packed items merge into few runs, so a search reads little. */
#include "packers.h"

/* An item is filed no higher than the level that has this many nodes. That costs a long item more to file, but lets
 * its run merge with those of the items around it. */
enum { TOP_NODES = 32, MAX_LISTS = 160, CHUNK_RUNS = 1 << 12 };

typedef struct {
    int64_t start, end;
} Run;

typedef struct {
    Run *runs;
    int32_t count, room;
} Runs;

struct FirstFit {
    Job *job;
    const Problem *problem;
    int32_t leaves;
    Runs *touching; /* of the items filed at or below the node */
    Runs *covering; /* of the items filed at the node; inner nodes only */
    Run *chunk;
    int32_t chunk_left;
};

typedef struct {
    const Run *next, *end;
} Cursor;

FirstFit *first_fit_new(Job *job, const Problem *problem) {
    FirstFit *fit = TAKE(job, FirstFit, 1);
    *fit = (FirstFit){.job = job, .problem = problem, .leaves = 1};
    while (fit->leaves < problem->sections) fit->leaves *= 2;
    fit->touching = TAKE(job, Runs, 2 * fit->leaves);
    fit->covering = TAKE(job, Runs, fit->leaves);
    return fit;
}

static void grow(FirstFit *fit, Runs *list) {
    list->room = MAX(2 * list->room, 2);
    if (fit->chunk_left < list->room) {
        fit->chunk_left = MAX(MIN(CHUNK_RUNS, 8 * fit->leaves), list->room);
        fit->chunk = TAKE(fit->job, Run, fit->chunk_left);
    }
    if (list->count) memcpy(fit->chunk, list->runs, (size_t)list->count * sizeof(Run));
    list->runs = fit->chunk;
    fit->chunk += list->room, fit->chunk_left -= list->room;
}

/* False if the list had those addresses already. */
static bool add(FirstFit *fit, Runs *list, Run run) {
    int32_t from = 0;
    for (int32_t to = list->count; from < to;) {
        int32_t middle = (from + to) / 2;
        if (list->runs[middle].end < run.start)
            from = middle + 1;
        else
            to = middle;
    }
    fit->job->work += 4;
    if (from < list->count && list->runs[from].start <= run.start && run.end <= list->runs[from].end) return false;
    int32_t to = from;
    for (; to < list->count && list->runs[to].start <= run.end; to++)
        run = (Run){MIN(run.start, list->runs[to].start), MAX(run.end, list->runs[to].end)};
    if (to == from && list->count == list->room) grow(fit, list);
    if (to != from + 1 && to < list->count) {
        memmove(list->runs + from + 1, list->runs + to, (size_t)(list->count - to) * sizeof(Run));
        fit->job->work += (list->count - to) / 8;
    }
    list->runs[from] = run;
    list->count += from + 1 - to;
    return true;
}

static void file_at(FirstFit *fit, int32_t node, Run run) {
    if (node < MIN(TOP_NODES, fit->leaves)) {
        file_at(fit, 2 * node, run);
        file_at(fit, 2 * node + 1, run);
        return;
    }
    if (node < fit->leaves) add(fit, &fit->covering[node], run);
    while (node && add(fit, &fit->touching[node], run)) node /= 2;
}

static Cursor *open_list(Cursor *cursor, const Runs *list) {
    if (list->count) *cursor++ = (Cursor){list->runs, list->runs + list->count};
    return cursor;
}

static int64_t lowest_gap(FirstFit *fit, const Item *item, const int32_t *nodes, int count) {
    Cursor lists[1 + MAX_LISTS], *cursors = lists + 1, *end = cursors; /* the spare one lets a cursor step back */
    int32_t l = (item->first + fit->leaves) / 2, r = (item->end - 1 + fit->leaves) / 2;
    for (; l >= TOP_NODES; l /= 2, r /= 2) {
        end = open_list(end, &fit->covering[l]);
        if (r != l) end = open_list(end, &fit->covering[r]);
    }
    while (count) end = open_list(end, &fit->touching[nodes[--count]]);

    int64_t at = 0, steps = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (Cursor *cursor = cursors; cursor < end; cursor++, steps++) {
            for (; cursor->next < cursor->end && cursor->next->start - item->size < at; cursor->next++, steps++)
                if (cursor->next->end > at) at = round_up(cursor->next->end, item->alignment), moved = true;
            if (cursor->next == cursor->end) *cursor-- = *--end;
        }
    }
    fit->job->work += steps;
    return at;
}

int64_t first_fit_pack(FirstFit *fit, const int32_t *order, int64_t *offset) {
    const Problem *problem = fit->problem;
    for (int32_t node = 0; node < fit->leaves; node++)
        fit->covering[node].count = fit->touching[node].count = fit->touching[fit->leaves + node].count = 0;
    for (int32_t i = 0; i < problem->count; i++) {
        if (job_spend(fit->job, 20)) return NO_PLAN;
        const Item *item = &problem->items[order[i]];
        int32_t nodes[64];
        int count = 0;
        for (int32_t l = item->first + fit->leaves, r = item->end + fit->leaves; l < r; l /= 2, r /= 2) {
            if (l & 1) nodes[count++] = l++;
            if (r & 1) nodes[count++] = --r;
        }
        int64_t at = offset[order[i]] = lowest_gap(fit, item, nodes, count);
        while (count) file_at(fit, nodes[--count], (Run){at, at + item->size});
    }
    return problem_height(problem, offset);
}
