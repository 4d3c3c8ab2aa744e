/* A k-d tree over (first, end). */
#include "waiting.h"

#define TAKEN INT32_MAX

/* The node for points [from, to) is the middle one, and describes them all. */
typedef struct {
    int32_t item, first, end, rank;
    int32_t least_first, most_first, least_end, most_end, best_rank;
} Point;

struct Waiting {
    Job *job;
    int32_t count;
    const int32_t *order;
    Point *points;
    int32_t *point_of;
};

static int64_t coordinate(const Point *point, bool by_end) {
    return (int64_t)(by_end ? point->end : point->first) << 32 | (by_end ? point->first : point->end);
}

static void select_middle(Job *job, Point *points, int32_t from, int32_t to, bool by_end) {
    for (int32_t middle = (from + to) / 2, last = to - 1; from < last;) {
        int64_t pivot = coordinate(&points[from + job_below(job, last - from + 1)], by_end);
        int32_t i = from, j = last;
        while (i <= j) {
            while (coordinate(&points[i], by_end) < pivot) i++;
            while (coordinate(&points[j], by_end) > pivot) j--;
            if (i > j) break;
            Point swapped = points[i];
            points[i++] = points[j];
            points[j--] = swapped;
        }
        if (middle <= j)
            last = j;
        else if (middle >= i)
            from = i;
        else
            break;
    }
}

static void build(Waiting *waiting, int32_t from, int32_t to) {
    if (from == to || job_spend(waiting->job, 3 * (to - from))) return;
    Point box = {.least_first = INT32_MAX, .least_end = INT32_MAX};
    for (const Point *point = waiting->points + from; point < waiting->points + to; point++) {
        box.least_first = MIN(box.least_first, point->first), box.most_first = MAX(box.most_first, point->first);
        box.least_end = MIN(box.least_end, point->end), box.most_end = MAX(box.most_end, point->end);
    }
    select_middle(waiting->job, waiting->points, from, to,
                  box.most_end - box.least_end > box.most_first - box.least_first);
    int32_t middle = (from + to) / 2;
    Point *node = &waiting->points[middle];
    box.item = node->item, box.first = node->first, box.end = node->end;
    *node = box;
    waiting->point_of[node->item] = middle;
    build(waiting, from, middle);
    build(waiting, middle + 1, to);
}

Waiting *waiting_new(Job *job, const Problem *problem) {
    Waiting *waiting = TAKE(job, Waiting, 1);
    *waiting = (Waiting){.job = job, .count = problem->count, .points = TAKE(job, Point, problem->count)};
    waiting->point_of = TAKE(job, int32_t, problem->count);
    for (int32_t i = 0; i < problem->count; i++)
        waiting->points[i] = (Point){.item = i, .first = problem->items[i].first, .end = problem->items[i].end};
    build(waiting, 0, problem->count);
    return job->over ? NULL : waiting;
}

static int32_t best_of(const Point *points, int32_t from, int32_t to) {
    return from < to ? points[(from + to) / 2].best_rank : TAKEN;
}

/* Recompute best_rank on the way to the point `changed`, or everywhere if that is NONE. */
static void refresh(Point *points, int32_t from, int32_t to, int32_t changed) {
    if (from == to) return;
    int32_t middle = (from + to) / 2;
    if (changed < middle) refresh(points, from, middle, changed);
    if (changed > middle || changed == NONE) refresh(points, middle + 1, to, changed);
    int32_t below = MIN(best_of(points, from, middle), best_of(points, middle + 1, to));
    points[middle].best_rank = MIN(points[middle].rank, below);
}

static int32_t best_within(Waiting *waiting, int32_t from, int32_t to, const Stretch *within, int32_t best) {
    if (from == to) return best;
    int32_t middle = (from + to) / 2;
    const Point *points = waiting->points, *node = &points[middle];
    waiting->job->work += 2;
    if (node->best_rank >= best || node->most_first < within->first || node->least_end > within->end) return best;
    if (node->least_first >= within->first && node->most_end <= within->end) return node->best_rank;
    if (node->first >= within->first && node->end <= within->end) best = MIN(best, node->rank);
    if (best_of(points, from, middle) < best_of(points, middle + 1, to))
        return best_within(waiting, middle + 1, to, within, best_within(waiting, from, middle, within, best));
    return best_within(waiting, from, middle, within, best_within(waiting, middle + 1, to, within, best));
}

void waiting_fill(Waiting *waiting, const int32_t *order) {
    waiting->order = order;
    for (int32_t rank = 0; rank < waiting->count; rank++) waiting->points[waiting->point_of[order[rank]]].rank = rank;
    refresh(waiting->points, 0, waiting->count, NONE);
}

int32_t waiting_take(Waiting *waiting, Stretch within) {
    int32_t rank = best_within(waiting, 0, waiting->count, &within, TAKEN);
    if (rank == TAKEN) return NONE;
    int32_t point = waiting->point_of[waiting->order[rank]];
    waiting->points[point].rank = TAKEN;
    refresh(waiting->points, 0, waiting->count, point);
    return waiting->order[rank];
}
