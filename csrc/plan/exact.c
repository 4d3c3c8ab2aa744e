/* A complete search for a plan of a given height.
 *
 * The plan grows from the bottom. Each section has a floor, below which all is settled. A *hollow* is a level stretch
 * of floor that no unplaced item can leave without climbing. The search picks one section of one hollow, and branches
 * on what lies on the floor there: one of the items within the hollow, or nothing, which raises that floor.
 *
 * It is free to pick any such section, and takes the one with the fewest branches for its blame, so that it fails
 * early. A failure depends only on a stretch of sections, and choices made outside that stretch are jumped over.
 * Only plans in which every item rests on another, or on the ground, are visited. */
#include "packers.h"

enum { MAX_ITEMS = 4000, MAX_CELLS = 1 << 21, MAX_TRAIL = 1 << 23 };
#define PLACED INT64_MAX

typedef struct {
    int64_t *where, was;
} Change;

typedef struct {
    Stretch hollow;
    Stretch changed; /* by the branch being tried */
    Stretch cause;   /* of the failures of the branches tried so far */
    int64_t level;
    int32_t section; /* NONE if nothing can lie anywhere in the hollow */
    int32_t turn;    /* of the next branch, or NONE after the last */
    int32_t item, trail;
} Choice;

struct Exact {
    Job *job;
    const Item *items;
    int32_t count, sections, unplaced;
    int32_t snug; /* how many ranks an item loses for each step that it would leave in the floor */
    int64_t capacity;
    float *blame;

    /* By item. */
    int64_t *lowest; /* the highest floor under it, or PLACED */
    int64_t *ground; /* the highest top of a placed item under it */
    int64_t *offset;
    int32_t *rank, *twin; /* the twin is an earlier item of the same shape, and is placed first */

    /* By section. While a plan is possible, floor + remaining <= capacity. */
    int64_t *floor, *remaining;
    int32_t *crossing;          /* unplaced items that are alive in both this section and the one before */
    int32_t *starts;            /* the first item that starts here or later */
    int32_t *members, *listing; /* members[listing[s] .. listing[s + 1]) are alive in s */
    int32_t *witness;           /* a member that was last seen to lie low enough */
    int32_t *options;

    Change *trail;
    Choice *choices;
    int32_t trail_used, trail_room, choices_room;
};

static int64_t cells(const Problem *problem) {
    int64_t total = 0;
    for (int32_t i = 0; i < problem->count; i++) total += problem->items[i].end - problem->items[i].first;
    return total;
}

bool exact_suits(const Problem *problem) { return problem->count <= MAX_ITEMS && cells(problem) <= MAX_CELLS; }

Exact *exact_new(Job *job, const Problem *problem) {
    int32_t count = problem->count, sections = problem->sections;
    const Item *items = problem->items;
    Exact *x = TAKE(job, Exact, 1);
    *x = (Exact){.job = job, .items = items, .count = count, .sections = sections};
    x->lowest = TAKE(job, int64_t, count), x->ground = TAKE(job, int64_t, count);
    x->rank = TAKE(job, int32_t, count), x->twin = TAKE(job, int32_t, count);
    x->floor = TAKE(job, int64_t, sections), x->remaining = problem_loads(job, problem);
    x->crossing = TAKE(job, int32_t, sections + 1), x->starts = TAKE(job, int32_t, sections + 1);
    x->members = TAKE(job, int32_t, cells(problem)), x->listing = TAKE(job, int32_t, sections + 1);
    x->witness = TAKE(job, int32_t, sections), x->options = TAKE(job, int32_t, sections + 1);
    x->unplaced = count;

    for (int32_t i = 0; i < count; i++) {
        x->starts[items[i].first + 1] = i + 1;
        for (int32_t s = items[i].first; s < items[i].end; s++) x->listing[s]++, x->crossing[s] += s > items[i].first;
        x->twin[i] = NONE;
        for (int32_t j = i - 1; j >= 0 && items[j].first == items[i].first && x->twin[i] == NONE; j--)
            if (items[j].end == items[i].end && items[j].size == items[i].size &&
                items[j].alignment == items[i].alignment)
                x->twin[i] = j;
    }
    for (int32_t s = 1; s <= sections; s++) {
        x->listing[s] += x->listing[s - 1];
        x->starts[s] = MAX(x->starts[s], x->starts[s - 1]);
    }
    for (int32_t i = 0; i < count; i++)
        for (int32_t s = items[i].first; s < items[i].end; s++) x->members[--x->listing[s]] = x->witness[s] = i;
    job->work += 2 * cells(problem);
    return x;
}

static void *doubled(Job *job, void *old, int32_t *room, size_t size) {
    void *larger = job_take(job, (size_t)(2 * *room + 256), size);
    if (old) memcpy(larger, old, (size_t)*room * size);
    *room = 2 * *room + 256;
    return larger;
}

static inline void set(Exact *x, int64_t *where, int64_t value) {
    if (x->trail_used == x->trail_room) x->trail = doubled(x->job, x->trail, &x->trail_room, sizeof(Change));
    x->trail[x->trail_used++] = (Change){where, *where};
    *where = value;
}

static Stretch hull(Stretch a, Stretch b) { return (Stretch){MIN(a.first, b.first), MAX(a.end, b.end)}; }

static void count_item(Exact *x, const Item *item, int sign) {
    x->unplaced += sign;
    for (int32_t s = item->first; s < item->end; s++) x->remaining[s] += sign * item->size;
    for (int32_t s = item->first + 1; s < item->end; s++) x->crossing[s] += sign;
    x->job->work += item->end - item->first;
}

static void undo(Exact *x, Choice *choice) {
    while (x->trail_used > choice->trail) {
        Change change = x->trail[--x->trail_used];
        *change.where = change.was;
    }
    if (choice->item != NONE) count_item(x, &x->items[choice->item], 1);
    choice->item = NONE;
}

/* The sections that show why nothing in `section` can start at or below `limit`: out to the nearest higher floors. */
static Stretch explain(Exact *x, int32_t section, int64_t limit) {
    Stretch cause = {section, section + 1};
    x->blame[section] += 1;
    if (x->floor[section] > limit) return cause;
    while (x->crossing[cause.first] && x->floor[cause.first] <= limit) cause.first--;
    while (x->crossing[cause.end] && x->floor[cause.end - 1] <= limit) cause.end++;
    return cause;
}

/* Each section needs an item that can start low enough for all the others to fit above it. */
static bool has_room(Exact *x, Stretch stretch, Stretch *cause) {
    x->job->work += stretch.end - stretch.first;
    for (int32_t s = stretch.first; s < stretch.end; s++) {
        int64_t limit = x->capacity - x->remaining[s];
        if (x->lowest[x->witness[s]] <= limit) continue;
        if (!x->remaining[s] && x->floor[s] <= limit) continue;
        int32_t at = x->listing[s], end = x->listing[s + 1];
        while (at < end && x->lowest[x->members[at]] > limit) at++;
        x->job->work += at - x->listing[s];
        if (at == end) return *cause = explain(x, s, limit), false;
        x->witness[s] = x->members[at];
    }
    return true;
}

static inline void lift(Exact *x, int32_t i, int64_t level, bool solid, Stretch *lifted) {
    if (x->lowest[i] == PLACED) return;
    if (solid && x->ground[i] < level) set(x, &x->ground[i], level);
    if (x->lowest[i] >= level) return;
    set(x, &x->lowest[i], level);
    *lifted = hull(*lifted, (Stretch){x->items[i].first, x->items[i].end});
}

static bool raise_floor(Exact *x, Stretch stretch, int64_t level, bool solid, Stretch *cause) {
    Stretch lifted = stretch;
    for (int32_t s = stretch.first; s < stretch.end; s++) set(x, &x->floor[s], level);
    int32_t from = x->listing[stretch.first], to = x->listing[stretch.first + 1];
    for (int32_t at = from; at < to; at++) lift(x, x->members[at], level, solid, &lifted);
    for (int32_t i = x->starts[stretch.first + 1]; i < x->starts[stretch.end]; i++) lift(x, i, level, solid, &lifted);
    x->job->work += 2 * (to - from + x->starts[stretch.end] - x->starts[stretch.first]);
    return has_room(x, lifted, cause);
}

/* For an item that starts in the hollow. */
static inline bool can_lie(const Exact *x, int32_t i, Stretch hollow, int64_t level) {
    return x->lowest[i] == level && x->items[i].end <= hollow.end && x->ground[i] == level &&
           (x->twin[i] == NONE || x->lowest[x->twin[i]] == PLACED);
}

/* The lower of the floors that an unplaced item meets on leaving the hollow. */
static int64_t brim(const Exact *x, Stretch hollow) {
    int64_t left = x->crossing[hollow.first] ? x->floor[hollow.first - 1] : INT64_MAX;
    int64_t right = x->crossing[hollow.end] ? x->floor[hollow.end] : INT64_MAX;
    return MIN(left, right);
}

/* Count the items that can lie in each section of a hollow, and keep the most pressing section in `best`. */
static void weigh(Exact *x, Stretch hollow, Choice *best, float *best_score) {
    int64_t level = x->floor[hollow.first], least_waste = brim(x, hollow) - level;
    int32_t *options = x->options;
    memset(options + hollow.first, 0, (size_t)(hollow.end - hollow.first + 1) * sizeof *options);
    bool any = false;
    for (int32_t i = x->starts[hollow.first]; i < x->starts[hollow.end]; i++) {
        if (!can_lie(x, i, hollow, level)) continue;
        options[x->items[i].first]++, options[x->items[i].end]--;
        least_waste = MIN(least_waste, x->items[i].size);
        any = true;
    }
    x->job->work += x->starts[hollow.end] - x->starts[hollow.first] + 2 * (hollow.end - hollow.first);
    if (!any) {
        *best = (Choice){.hollow = hollow, .level = level, .section = NONE};
        *best_score = 0;
        return;
    }
    for (int32_t s = hollow.first, open = 0; s < hollow.end; s++) {
        open += options[s];
        bool can_waste = x->capacity - level - x->remaining[s] >= least_waste;
        if (!open && can_waste) continue;
        float score = (float)(open + can_waste) / (x->blame[s] + 1);
        if (open + can_waste <= 1) score = open ? 1e-20f : 0;
        if (score >= *best_score) continue;
        *best = (Choice){.hollow = hollow, .level = level, .section = s};
        *best_score = score;
    }
}

static Choice choose(Exact *x) {
    Choice best = {0};
    float best_score = 1e30f;
    for (int32_t s = 0; s < x->sections && best_score > 0;) {
        Stretch stretch = {s, s + 1};
        while (x->crossing[stretch.end] && x->floor[stretch.end] == x->floor[s]) stretch.end++;
        if (x->remaining[s] && brim(x, stretch) > x->floor[s]) weigh(x, stretch, &best, &best_score);
        s = stretch.end;
    }
    best.item = NONE, best.trail = x->trail_used;
    best.cause = (Stretch){best.hollow.first - (x->crossing[best.hollow.first] > 0),
                           best.hollow.end + (x->crossing[best.hollow.end] > 0)};
    return best;
}

/* Leave the floor bare in the chosen section, or in the whole hollow if nothing can lie in it. Whatever comes there
 * next rests on the brim or on an item that lies elsewhere in the hollow. */
static bool leave_bare(Exact *x, Choice *choice, Stretch *cause) {
    int64_t level = brim(x, choice->hollow);
    int32_t s = choice->section;
    choice->changed = s == NONE ? choice->hollow : (Stretch){s, s + 1};
    for (int32_t i = x->starts[choice->hollow.first]; s != NONE && i < x->starts[choice->hollow.end]; i++)
        if ((s < x->items[i].first || x->items[i].end <= s) && can_lie(x, i, choice->hollow, choice->level))
            level = MIN(level, choice->level + x->items[i].size);
    *cause = choice->changed;
    if (level == INT64_MAX) return false;
    /* An item that would fit in the space given up could as well lie there. */
    for (int32_t i = x->starts[choice->changed.first]; i < x->starts[choice->changed.end]; i++)
        if (x->lowest[i] != PLACED && x->items[i].end <= choice->changed.end &&
            round_up(choice->level, x->items[i].alignment) + x->items[i].size <= level)
            return false;
    return raise_floor(x, choice->changed, level, false, cause);
}

/* Where an item comes among the branches of a choice. No two come at the same place. */
static int32_t turn_of(const Exact *x, int32_t i, const Choice *choice) {
    const Item *item = &x->items[i];
    int64_t top = choice->level + item->size;
    int steps = 0;
    if (item->first > choice->hollow.first)
        steps += 2;
    else
        steps += x->crossing[item->first] && x->floor[item->first - 1] != top;
    if (item->end < choice->hollow.end)
        steps += 2;
    else
        steps += x->crossing[item->end] && x->floor[item->end] != top;
    return (x->rank[i] + steps * x->snug) * MAX_ITEMS + i;
}

static int32_t next_item(Exact *x, Choice *choice) {
    if (choice->section == NONE) return NONE;
    int32_t best = NONE, least = INT32_MAX, from = x->starts[choice->hollow.first], to = x->starts[choice->section + 1];
    for (int32_t i = from; i < to; i++) {
        if (x->items[i].end <= choice->section || !can_lie(x, i, choice->hollow, choice->level)) continue;
        int32_t turn = turn_of(x, i, choice);
        if (turn >= choice->turn && turn < least) best = i, least = turn;
    }
    x->job->work += to - from;
    if (best != NONE) choice->turn = least + 1;
    return best;
}

static bool try_next_branch(Exact *x, Choice *choice, Stretch *cause) {
    int32_t i = choice->item = next_item(x, choice);
    if (i == NONE) {
        choice->turn = NONE;
        return leave_bare(x, choice, cause);
    }
    const Item *item = &x->items[i];
    choice->changed = (Stretch){item->first, item->end};
    x->offset[i] = round_up(choice->level, item->alignment);
    set(x, &x->lowest[i], PLACED);
    count_item(x, item, -1);
    return raise_floor(x, choice->changed, x->offset[i] + item->size, true, cause);
}

/* Undo choices up to the last that touched `cause` and has a branch left. Returns how many choices remain. */
static int32_t jump_back(Exact *x, int32_t depth, Stretch cause) {
    for (; depth; depth--) {
        Choice *choice = &x->choices[depth - 1];
        undo(x, choice);
        if (choice->changed.end <= cause.first || cause.end <= choice->changed.first) continue;
        cause = choice->cause = hull(choice->cause, cause);
        if (choice->turn != NONE) break;
    }
    return depth;
}

Outcome exact_pack(Exact *x, const int32_t *order, int64_t capacity, int64_t failures, float *blame, int64_t *offset) {
    x->capacity = capacity, x->blame = blame, x->offset = offset;
    for (int32_t rank = 0; rank < x->count; rank++) x->rank[order[rank]] = rank;
    x->snug = job_below(x->job, 4) ? job_below(x->job, 2 * x->count) : 0;
    Stretch cause;
    if (!has_room(x, (Stretch){0, x->sections}, &cause)) return EXACT_IMPOSSIBLE;

    Outcome outcome = EXACT_GAVE_UP;
    int32_t depth = 0;
    for (bool sound = true; failures > 0 && x->trail_used < MAX_TRAIL && !job_spend(x->job, 30 + x->sections);) {
        if (sound && !x->unplaced) {
            outcome = EXACT_FOUND;
            break;
        }
        if (sound) {
            if (depth == x->choices_room) x->choices = doubled(x->job, x->choices, &x->choices_room, sizeof(Choice));
            x->choices[depth++] = choose(x);
        }
        sound = try_next_branch(x, &x->choices[depth - 1], &cause);
        if (sound) continue;
        failures--;
        depth = jump_back(x, depth, cause);
        if (!depth) return EXACT_IMPOSSIBLE;
    }
    while (depth) undo(x, &x->choices[--depth]);
    return outcome;
}
