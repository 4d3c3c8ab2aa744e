/* No method wins everywhere, so they take turns: greedy passes in several orders first, and then many short runs of
 * the complete search, each in a newly shuffled order. A part too large for that search lends it only its core, and
 * spends more time on greedy passes that learn where the plan grows too high. */
#include "improve.h"

#include <math.h>

enum { FIRST_TURN = 1 << 16, LONGEST_TURN = 1 << 26, FAILURES = 100, CORE_ITEMS = 3000, FEW_ITEMS = 1000 };

/* An order puts first the items with the greatest duration^a * size^b * (load of their fullest section)^c. */
typedef struct {
    double duration, size, load;
} Taste;

static const Taste TASTES[] = {{1, 1, 0},  {1e-3, 1, 0}, {1, 1e-3, 0}, {1e-2, 1e-4, 30},
                               {1, .5, 0}, {1, 1, 8},    {1, 0, 8}};
enum { TASTE_COUNT = sizeof TASTES / sizeof *TASTES };

typedef struct {
    Job *job;
    const Problem *problem;
    int64_t *load, *key;
    int32_t *order;
    float (*logs)[3];
} Ranking;

typedef struct {
    Job *job;
    Part *part;
    int64_t enough, *offset;
    Ranking ranking;
    FirstFit *fit;
    Skyline *skyline;
} Turn;

static Ranking ranking_new(Job *job, const Problem *problem) {
    Ranking ranking = {.job = job, .problem = problem, .load = problem_loads(job, problem)};
    ranking.key = problem_peaks(job, problem, ranking.load);
    ranking.order = sorted_indices(job, problem->count, NULL);
    ranking.logs = job_take(job, (size_t)problem->count, sizeof *ranking.logs);
    for (int32_t i = 0; i < problem->count; i++) {
        ranking.logs[i][0] = logf((float)(problem->items[i].end - problem->items[i].first));
        ranking.logs[i][1] = logf((float)problem->items[i].size);
        ranking.logs[i][2] = logf((float)ranking.key[i]);
    }
    return ranking;
}

static const int32_t *rank(Ranking *ranking, const Taste *taste, double noise) {
    for (int32_t i = 0; i < ranking->problem->count; i++) {
        const float *logs = ranking->logs[i];
        double score = taste->duration * logs[0] + taste->size * logs[1] + taste->load * logs[2];
        ranking->key[i] = -(int64_t)((score + noise * job_fraction(ranking->job)) * 0x1p20);
    }
    sort_by(ranking->job, ranking->order, ranking->problem->count, ranking->key);
    return ranking->order;
}

static const int32_t *shuffle(Ranking *ranking) {
    const Taste *taste = &TASTES[job_below(ranking->job, TASTE_COUNT)];
    return rank(ranking, taste, 2 * job_fraction(ranking->job));
}

static bool finished(Turn *turn) { return turn->part->height <= turn->enough || job_glance(turn->job); }

static void offer(Turn *turn, int64_t height) {
    Part *part = turn->part;
    if (height >= part->height) return;
    part->height = height;
    turn->job->progress->best = MAX(part->base + height, part->rival) * part->unit;
    memcpy(part->offset, turn->offset, (size_t)part->problem.count * sizeof *part->offset);
}

/* Turn the plan upside down and let its items fall. That closes gaps, and is repeated while it does. */
static void settle(Turn *turn, int64_t height) {
    const Problem *problem = &turn->part->problem;
    offer(turn, height);
    for (int64_t before = NO_PLAN; height < before && !finished(turn); offer(turn, height)) {
        for (int32_t i = 0; i < problem->count; i++) turn->ranking.key[i] = -turn->offset[i] - problem->items[i].size;
        sort_by(turn->job, turn->ranking.order, problem->count, turn->ranking.key);
        before = height - height / 4096;
        height = first_fit_pack(turn->fit, turn->ranking.order, turn->offset);
    }
}

static void pack_greedily(Turn *turn, const int32_t *order, bool bottom_up) {
    if (job_glance(turn->job)) return;
    if (bottom_up && !turn->skyline) turn->skyline = skyline_new(turn->job, &turn->part->problem);
    settle(turn, bottom_up ? skyline_pack(turn->skyline, order, turn->offset)
                           : first_fit_pack(turn->fit, order, turn->offset));
}

/* Pack bottom-up, preferring the items that cover the most weight. A section weighs more the fuller it is, and the more
 * it has overflowed in earlier passes, so those sections are left the fewest gaps. */
static void pack_by_weight(Turn *turn) {
    Job *job = turn->job;
    const Problem *problem = &turn->part->problem;
    float *pressure = turn->part->blame + 2 * (int64_t)problem->sections;
    if (!turn->skyline) turn->skyline = skyline_new(job, problem);
    Scratch *mark = job->scratch;
    double *sum = TAKE(job, double, problem->sections + 1), *excess = TAKE(job, double, problem->sections + 1);
    for (int32_t s = 0; s < problem->sections; s++)
        sum[s + 1] = sum[s] + 1e-6 + pow((double)turn->ranking.load[s] / (double)turn->enough, 8) * exp(pressure[s]);
    double by_size = 1e-3 + 0.3 * pow(job_fraction(job), 4);
    for (int32_t i = 0; i < problem->count; i++) {
        double covered = fmax(sum[problem->items[i].end] - sum[problem->items[i].first], 1e-6);
        turn->ranking.key[i] = -(int64_t)((log(covered) + by_size * turn->ranking.logs[i][1]) * 0x1p20);
    }
    sort_by(job, turn->ranking.order, problem->count, turn->ranking.key);
    int64_t height = skyline_pack(turn->skyline, turn->ranking.order, turn->offset);

    for (int32_t i = 0; height != NO_PLAN && i < problem->count; i++) {
        const Item *item = &problem->items[i];
        int64_t over = item->size - MAX(turn->enough - turn->offset[i], 0);
        if (over > 0) excess[item->first] += (double)over, excess[item->end] -= (double)over;
    }
    double most = 1, rate = 0.5 + 2.5 * job_fraction(job);
    for (int32_t s = 0; s < problem->sections; s++) excess[s + 1] += excess[s], most = fmax(most, excess[s]);
    for (int32_t s = 0; s < problem->sections; s++) pressure[s] = (float)(0.95 * pressure[s] + rate * excess[s] / most);
    job_release(job, mark);
    job->work += 10 * (int64_t)problem->count;
    if (job_below(job, 4))
        offer(turn, height);
    else
        settle(turn, height);
}

/* Mostly short runs, with a rare long one, so that small problems are in the end searched in full. */
static int64_t patience(Job *job) { return (int64_t)FAILURES << __builtin_ctz(job_below(job, 1 << 30) | 1 << 28) / 2; }

static Outcome search(Ranking *ranking, Exact *exact, int64_t capacity, float *blame, int64_t *offset) {
    for (int32_t s = 0; s < ranking->problem->sections; s++) blame[s] *= 0.9f;
    return exact_pack(exact, shuffle(ranking), capacity, patience(ranking->job), blame, offset);
}

/* A height part of the way down from the best plan to the goal. */
static int64_t step_down(Turn *turn) {
    int64_t gap = turn->part->height - turn->enough;
    return turn->part->height - 1 - (int64_t)((double)(gap - 1) * exp2(-1 - 6 * job_fraction(turn->job)));
}

static void search_whole(Turn *turn, Exact *exact, bool at_goal) {
    Part *part = turn->part;
    int64_t capacity = at_goal ? turn->enough : step_down(turn);
    float *blame = part->blame + (at_goal ? 0 : part->problem.sections);
    Outcome outcome = search(&turn->ranking, exact, capacity, blame, turn->offset);
    if (outcome == EXACT_FOUND) settle(turn, problem_height(&part->problem, turn->offset));
    if (outcome == EXACT_IMPOSSIBLE) turn->enough = part->bound = capacity + 1;
}

/* Up to `count` items that meet the sections which are fullest, or in which earlier plans were too high. */
static Problem choose_core(Turn *turn, int32_t count) {
    Job *job = turn->job;
    const Problem *problem = &turn->part->problem;
    int64_t *heat = TAKE(job, int64_t, problem->sections);
    for (int32_t s = 0; s < problem->sections; s++)
        heat[s] = (int64_t)(0x1p30 * ((double)turn->ranking.load[s] / (double)turn->enough + turn->part->blame[s]));
    int64_t *key = problem_peaks(job, problem, heat);
    for (int32_t i = 0; i < problem->count; i++)
        key[i] = -key[i] - (int64_t)(0x1p30 * (double)problem->items[i].size / (double)turn->enough);
    int32_t *hottest = sorted_indices(job, problem->count, key);
    Problem core = problem_subset(job, problem, hottest, MIN(count, problem->count));
    while (!exact_suits(&core)) core = problem_subset(job, problem, hottest, core.count * 2 / 3);
    return core;
}

static void blame_overflows(Turn *turn, int64_t capacity) {
    const Problem *problem = &turn->part->problem;
    for (int32_t s = 0; s < problem->sections; s++) turn->part->blame[s] *= 0.9f;
    for (int32_t i = 0; i < problem->count; i++) {
        const Item *item = &problem->items[i];
        if (turn->offset[i] + item->size <= capacity) continue;
        float *blame = &turn->part->blame[item->first + job_below(turn->job, item->end - item->first)];
        float heat = 0.2f * (float)job_fraction(turn->job);
        *blame = MAX(*blame, heat);
    }
}

/* Place the core by search, and then the other items around it by first fit. */
static void search_core(Turn *turn, bool at_goal) {
    Job *job = turn->job;
    const Problem *problem = &turn->part->problem;
    int64_t capacity = at_goal ? turn->enough : step_down(turn);
    shuffle(&turn->ranking);
    int64_t *key = turn->ranking.key;
    for (int32_t i = 0; i < problem->count; i++) key[i] = capacity;

    Scratch *mark = job->scratch;
    Problem core = choose_core(turn, (int32_t)(CORE_ITEMS * exp2(-4 * job_fraction(job))));
    Ranking ranking = ranking_new(job, &core);
    Exact *exact = exact_new(job, &core);
    float *blame = TAKE(job, float, core.sections);
    Outcome outcome = EXACT_GAVE_UP;
    for (int64_t until = job->work + 500 * (int64_t)problem->count; outcome == EXACT_GAVE_UP && !job->over;) {
        outcome = search(&ranking, exact, capacity, blame, turn->offset);
        if (job->work > until) break;
    }
    for (int32_t i = 0; outcome == EXACT_FOUND && i < core.count; i++) key[core.items[i].row] = turn->offset[i];
    job_release(job, mark);

    if (outcome == EXACT_IMPOSSIBLE) turn->enough = turn->part->bound = capacity + 1;
    if (outcome != EXACT_FOUND) return;
    sort_by(job, turn->ranking.order, problem->count, key);
    int64_t height = first_fit_pack(turn->fit, turn->ranking.order, turn->offset);
    if (height != NO_PLAN) blame_overflows(turn, capacity);
    settle(turn, height);
}

/* Until the work reaches `until`, run whichever method has had least of its share. */
static void take_turns(Turn *turn, int64_t until) {
    enum { WEIGHTED, AT_GOAL, BELOW_BEST, GREEDY, METHODS };
    Job *job = turn->job;
    Exact *exact = exact_suits(&turn->part->problem) ? exact_new(job, &turn->part->problem) : NULL;
    const int price[METHODS] = {exact ? 16 : 1, 2, 2, 8};
    int64_t spent[METHODS] = {0};
    for (int round = 0; (job->work < until || round < METHODS) && !finished(turn); round++) {
        int method = 0;
        for (int other = 1; other < METHODS; other++)
            if (spent[other] < spent[method]) method = other;
        int64_t before = job->work;
        bool whole = exact && (turn->part->problem.count < FEW_ITEMS || job_below(job, 2));
        if (method == WEIGHTED)
            pack_by_weight(turn);
        else if (method == GREEDY)
            pack_greedily(turn, shuffle(&turn->ranking), job_below(job, 4));
        else if (whole)
            search_whole(turn, exact, method == AT_GOAL);
        else
            search_core(turn, method == AT_GOAL);
        spent[method] += (job->work - before + 1) * price[method];
    }
}

void improve(Job *job, Part *part, int64_t enough) {
    Scratch *mark = job->scratch;
    const Problem *problem = &part->problem;
    Turn turn = {.job = job, .part = part, .enough = enough, .offset = TAKE(job, int64_t, problem->count)};
    turn.ranking = ranking_new(job, problem);
    turn.fit = first_fit_new(job, problem);
    if (part->turns == 0) {
        int64_t until = job->work + 3 * (int64_t)LONGEST_TURN;
        for (int pass = 0; pass < 2 * TASTE_COUNT && (pass < 2 || job->work < until) && !finished(&turn); pass++)
            pack_greedily(&turn, rank(&turn.ranking, &TASTES[pass % TASTE_COUNT], 0), pass % 2 == 0);
    } else {
        int64_t length = (int64_t)FIRST_TURN << MIN(part->turns, 16);
        take_turns(&turn, job->work + MAX(MIN(length, LONGEST_TURN), 4000 * (int64_t)problem->count));
    }
    part->turns++;
    job_release(job, mark);
}
