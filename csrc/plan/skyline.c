/* Bottom-up packing. The skyline is a row of level steps. A step lower than both its neighbours takes the best item
 * that lies within it, or rises to the lower neighbour. A k-d tree over (first, end) finds that item. */
#include "packers.h"

#define PLACED INT32_MAX

/* The node for points [from, to) is the middle one, and describes them all. */
typedef struct {
    int32_t item, first, end, rank;
    int32_t least_first, most_first, least_end, most_end, best_rank;
} Point;

typedef struct {
    int32_t first, end;
    int64_t level;
} Step;

struct Skyline {
    Job *job;
    const Problem *problem;
    Point *points;
    int32_t *point_of;
    Step *left, *right; /* stacks of the steps on either side of the current one */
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

static void build(Skyline *skyline, int32_t from, int32_t to) {
    if (from == to || job_spend(skyline->job, 3 * (to - from))) return;
    Point box = {.least_first = INT32_MAX, .least_end = INT32_MAX};
    for (const Point *point = skyline->points + from; point < skyline->points + to; point++) {
        box.least_first = MIN(box.least_first, point->first), box.most_first = MAX(box.most_first, point->first);
        box.least_end = MIN(box.least_end, point->end), box.most_end = MAX(box.most_end, point->end);
    }
    select_middle(skyline->job, skyline->points, from, to,
                  box.most_end - box.least_end > box.most_first - box.least_first);
    int32_t middle = (from + to) / 2;
    Point *node = &skyline->points[middle];
    box.item = node->item, box.first = node->first, box.end = node->end;
    *node = box;
    skyline->point_of[node->item] = middle;
    build(skyline, from, middle);
    build(skyline, middle + 1, to);
}

Skyline *skyline_new(Job *job, const Problem *problem) {
    Skyline *skyline = TAKE(job, Skyline, 1);
    *skyline = (Skyline){.job = job, .problem = problem, .points = TAKE(job, Point, problem->count)};
    skyline->point_of = TAKE(job, int32_t, problem->count);
    skyline->left = TAKE(job, Step, problem->sections + 1);
    skyline->right = TAKE(job, Step, problem->sections + 1);
    for (int32_t i = 0; i < problem->count; i++)
        skyline->points[i] = (Point){.item = i, .first = problem->items[i].first, .end = problem->items[i].end};
    build(skyline, 0, problem->count);
    return skyline;
}

static int32_t best_of(const Point *points, int32_t from, int32_t to) {
    return from < to ? points[(from + to) / 2].best_rank : PLACED;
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

static int32_t best_within(Skyline *skyline, int32_t from, int32_t to, const Step *step, int32_t best) {
    if (from == to) return best;
    int32_t middle = (from + to) / 2;
    const Point *points = skyline->points, *node = &points[middle];
    skyline->job->work += 2;
    if (node->best_rank >= best || node->most_first < step->first || node->least_end > step->end) return best;
    if (node->least_first >= step->first && node->most_end <= step->end) return node->best_rank;
    if (node->first >= step->first && node->end <= step->end) best = MIN(best, node->rank);
    if (best_of(points, from, middle) < best_of(points, middle + 1, to))
        return best_within(skyline, middle + 1, to, step, best_within(skyline, from, middle, step, best));
    return best_within(skyline, from, middle, step, best_within(skyline, middle + 1, to, step, best));
}

int64_t skyline_pack(Skyline *skyline, const int32_t *order, int64_t *offset) {
    const Problem *problem = skyline->problem;
    if (skyline->job->over) return NO_PLAN;
    for (int32_t rank = 0; rank < problem->count; rank++) skyline->points[skyline->point_of[order[rank]]].rank = rank;
    refresh(skyline->points, 0, problem->count, NONE);
    Step *left = skyline->left, *right = skyline->right, step = {0, problem->sections, 0};
    left->level = right->level = INT64_MAX;
    for (int32_t placed = 0; placed < problem->count;) {
        if (job_spend(skyline->job, 10)) return NO_PLAN;
        if (left->level == step.level) step.first = (left--)->first;
        if (right->level == step.level) step.end = (right--)->end;
        if (left->level < step.level) {
            *++right = step, step = *left--;
            continue;
        }
        if (right->level < step.level) {
            *++left = step, step = *right--;
            continue;
        }
        int32_t rank = best_within(skyline, 0, problem->count, &step, PLACED);
        if (rank == PLACED) {
            step.level = MIN(left->level, right->level);
            continue;
        }
        int32_t chosen = order[rank];
        const Item *item = &problem->items[chosen];
        offset[chosen] = round_up(step.level, item->alignment);
        skyline->points[skyline->point_of[chosen]].rank = PLACED;
        refresh(skyline->points, 0, problem->count, skyline->point_of[chosen]);
        if (step.first < item->first) *++left = (Step){step.first, item->first, step.level};
        if (item->end < step.end) *++right = (Step){item->end, step.end, step.level};
        step = (Step){item->first, item->end, offset[chosen] + item->size};
        placed++;
    }
    return problem_height(problem, offset);
}
