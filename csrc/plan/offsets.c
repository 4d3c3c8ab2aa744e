/* An offset plan: cut the problem into independent parts, give each a quick plan, and keep improving the highest. */
#include "improve.h"

typedef struct {
    const plan_input *input;
    int64_t *result;
} Request;

typedef struct {
    Problem problem; /* in units */
    int64_t unit, *offset;
    bool aligned; /* some alignment is more than one unit */
    Part *parts;
    int32_t part_count;
} Layout;

typedef struct {
    int32_t from, to;
    int64_t base;
} Slice;

/* Count in the largest unit of which every offset can be a multiple. Equal alignments then vanish. */
static void rescale(Layout *layout) {
    Item *items = layout->problem.items, *end = items + layout->problem.count;
    int64_t grain = problem_grain(&layout->problem), unit = 0;
    for (Item *item = items; item < end; item++) {
        layout->aligned |= item->alignment != grain;
        if (unit != grain) unit = common_divisor(round_up(item->size, grain), unit);
    }
    layout->unit = unit = layout->aligned ? grain : unit;
    for (Item *item = items; item < end && unit > 1; item++) {
        item->size = (item->size + unit - 1) / unit;
        item->alignment = layout->aligned ? item->alignment / unit : 1;
    }
}

/* Items that are alive all through a slice lose nothing by going to its bottom. Move them out of it. */
static bool peel(Layout *layout, Slice *slice, int32_t end) {
    Item *items = layout->problem.items;
    int32_t from = slice->from, first = items[from].first;
    for (int32_t i = from; i < slice->to && items[i].first == first; i++) {
        Item item = items[i];
        if (item.end != end) continue;
        items[i] = items[slice->from];
        items[slice->from] = item;
        layout->offset[slice->from++] = slice->base;
        slice->base += item.size;
    }
    return slice->from > from;
}

static void add_part(Layout *layout, Slice slice, int32_t end, float *blame) {
    Item *items = layout->problem.items + slice.from;
    int32_t count = slice.to - slice.from, first = items[0].first;
    for (int32_t i = 0; i < count; i++) items[i].first -= first, items[i].end -= first;
    layout->parts[layout->part_count++] = (Part){.problem = {items, count, end - first},
                                                 .base = slice.base,
                                                 .offset = layout->offset + slice.from,
                                                 .blame = blame + WEIGHTS * (int64_t)first};
}

/* Cut wherever no item is alive on both sides, peel, and cut again. Deep nests are left whole, to keep this linear. */
static void split(Job *job, Layout *layout) {
    const Item *items = layout->problem.items;
    int32_t count = layout->problem.count, depth = 0;
    float *blame = TAKE(job, float, WEIGHTS *(int64_t)layout->problem.sections);
    layout->parts = TAKE(job, Part, count);
    Slice *stack = TAKE(job, Slice, count + 1);
    int64_t budget = 8 * (int64_t)count + (1 << 22);
    for (stack[depth++] = (Slice){0, count, 0}; depth;) {
        Slice rest = stack[--depth], slice = {rest.from, rest.from, rest.base};
        if (rest.from == rest.to) continue;
        int32_t end = items[rest.from].end;
        for (; slice.to < rest.to && items[slice.to].first < end; slice.to++) end = MAX(end, items[slice.to].end);
        budget -= slice.to - slice.from;
        rest.from = slice.to;
        if (rest.from < rest.to) stack[depth++] = rest;
        if (!layout->aligned && budget > 0 && peel(layout, &slice, end))
            stack[depth++] = slice;
        else
            add_part(layout, slice, end, blame);
    }
}

static int64_t top_of(const Part *part) { return part->base + part->height; }

static void publish(const Layout *layout, const Part *part, int64_t *result) {
    for (int32_t i = 0; i < part->problem.count; i++)
        result[part->problem.items[i].row] = (part->base + part->offset[i]) * layout->unit;
}

/* The parts form a heap with the highest first. */
static void sift_down(Layout *layout, int32_t at) {
    Part *parts = layout->parts, moved = parts[at];
    for (int32_t child = 2 * at + 1; child < layout->part_count; at = child, child = 2 * at + 1) {
        child += child + 1 < layout->part_count && top_of(&parts[child + 1]) > top_of(&parts[child]);
        if (top_of(&parts[child]) <= top_of(&moved)) break;
        parts[at] = parts[child];
    }
    parts[at] = moved;
}

static void lay_out(Job *job, void *argument) {
    const Request *request = argument;
    memset(request->result, 0, (size_t)request->input->count * sizeof *request->result);
    Layout layout = {.problem = problem_from_input(job, request->input)};
    if (!layout.problem.count) return;
    job->progress->bound = problem_arena_bound(job, &layout.problem);
    rescale(&layout);
    int64_t goal = problem_arena_bound(job, &layout.problem);
    layout.offset = TAKE(job, int64_t, layout.problem.count);
    split(job, &layout);
    publish(&layout, &(Part){.problem = layout.problem, .offset = layout.offset}, request->result);
    for (int32_t i = layout.part_count - 1; i >= 0; i--) {
        Part *part = &layout.parts[i];
        part->height = sweep_pack(job, &part->problem, part->offset);
        publish(&layout, part, request->result);
        sift_down(&layout, i);
    }
    job->answered = true;

    for (Part *highest = layout.parts;; sift_down(&layout, 0)) {
        int64_t height = layout.part_count ? MAX(goal, top_of(highest)) : goal;
        job->progress->best = height * layout.unit;
        if (height == goal || job_glance(job)) break;
        highest->unit = layout.unit, highest->rival = goal;
        for (int32_t i = 1; i < MIN(3, layout.part_count); i++)
            highest->rival = MAX(highest->rival, top_of(&layout.parts[i]));
        improve(job, highest, goal - highest->base);
        publish(&layout, highest, request->result);
        goal = MAX(goal, highest->base + highest->bound);
    }
}

int plan_offsets(const plan_input *input, double seconds, plan_progress *progress, int64_t *offset) {
    return job_run(seconds, progress, lay_out, &(Request){input, offset});
}
