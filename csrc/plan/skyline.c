/* Bottom-up packing. The skyline is a row of level steps. A step lower than both its neighbours takes the best item
 * that lies within it, or rises to the lower neighbour. */
#include "packers.h"
#include "waiting.h"

typedef struct {
    int32_t first, end;
    int64_t level;
} Step;

struct Skyline {
    Job *job;
    const Problem *problem;
    Waiting *waiting;
    Step *left, *right; /* stacks of the steps on either side of the current one */
};

Skyline *skyline_new(Job *job, const Problem *problem) {
    Skyline *skyline = TAKE(job, Skyline, 1);
    *skyline = (Skyline){.job = job, .problem = problem, .waiting = waiting_new(job, problem)};
    skyline->left = TAKE(job, Step, problem->sections + 1);
    skyline->right = TAKE(job, Step, problem->sections + 1);
    return skyline;
}

int64_t skyline_pack(Skyline *skyline, const int32_t *order, int64_t *offset) {
    const Problem *problem = skyline->problem;
    if (!skyline->waiting) return NO_PLAN;
    waiting_fill(skyline->waiting, order);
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
        int32_t chosen = waiting_take(skyline->waiting, (Stretch){step.first, step.end});
        if (chosen == NONE) {
            step.level = MIN(left->level, right->level);
            continue;
        }
        const Item *item = &problem->items[chosen];
        offset[chosen] = round_up(step.level, item->alignment);
        if (step.first < item->first) *++left = (Step){step.first, item->first, step.level};
        if (item->end < step.end) *++right = (Step){item->end, step.end, step.level};
        step = (Step){item->first, item->end, offset[chosen] + item->size};
        placed++;
    }
    return problem_height(problem, offset);
}
