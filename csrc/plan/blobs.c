/* A blob plan: a quick one in time order, then two greedy ones by size, then a search from the best. */
#include "blobs.h"
#include "waiting.h"

enum { GROUP = 64, MAX_BUSY_WORDS = 1 << 26 };
#define MAX_GREEDY_WORK ((int64_t)1 << 32)

typedef struct {
    const plan_input *input;
    int64_t *result;
} Request;

typedef struct {
    int32_t *blob; /* by item, or NONE */
    int64_t *size; /* by blob */
    int32_t count;
} Assignment;

static Assignment assignment_new(Job *job, const Problem *problem) {
    Assignment assignment = {TAKE(job, int32_t, problem->count), TAKE(job, int64_t, problem->count), 0};
    for (int32_t i = 0; i < problem->count; i++) assignment.blob[i] = NONE;
    return assignment;
}

/* The first bin in use from `bin` up, or else the last. */
static int bin_near(const uint64_t *filled, int bin) {
    for (int word = bin / 64; word < BINS / 64; word++) {
        uint64_t bits = word == bin / 64 ? filled[word] >> bin % 64 << bin % 64 : filled[word];
        if (bits) return word * 64 + __builtin_ctzll(bits);
    }
    for (int word = bin / 64; word >= 0; word--)
        if (filled[word]) return word * 64 + 63 - __builtin_clzll(filled[word]);
    return NONE;
}

/* Give new blobs to the items that have none: in time order, each takes the idle blob nearest in size. */
static void sweep(Job *job, const Problem *problem, Assignment *assignment) {
    Scratch *mark = job->scratch;
    int32_t idle[BINS] = {0}, *next_idle = TAKE(job, int32_t, problem->count), earlier = assignment->count;
    uint64_t filled[BINS / 64] = {0};
    const int32_t *ending = problem_by_end(job, problem);
    for (int32_t i = 0; i < problem->count; i++) {
        for (; problem->items[*ending].end <= problem->items[i].first; ending++) {
            int32_t blob = assignment->blob[*ending];
            if (blob < earlier) continue;
            int bin = bin_of(assignment->size[blob]);
            next_idle[blob] = filled[bin / 64] >> bin % 64 & 1 ? idle[bin] : NONE;
            idle[bin] = blob;
            filled[bin / 64] |= (uint64_t)1 << bin % 64;
        }
        if (assignment->blob[i] != NONE) continue;
        int bin = bin_near(filled, bin_of(problem->items[i].size));
        int32_t blob = assignment->blob[i] = bin == NONE ? assignment->count++ : idle[bin];
        if (bin != NONE && (idle[bin] = next_idle[blob]) == NONE) filled[bin / 64] ^= (uint64_t)1 << bin % 64;
        assignment->size[blob] = MAX(assignment->size[blob], problem->items[i].size);
    }
    job_release(job, mark);
}

/* One bit for each blob and section. Blobs lie side by side in groups, since they are tried one after another. */
static uint64_t *busy_word(uint64_t **busy, int32_t blob, int32_t word) {
    return &busy[blob / GROUP][(int64_t)word * GROUP + blob % GROUP];
}

static uint64_t mask_of(const Item *item, int32_t word) {
    uint64_t mask = word == item->first / 64 ? ~(uint64_t)0 << item->first % 64 : ~(uint64_t)0;
    return word == (item->end - 1) / 64 ? mask & ~(uint64_t)0 >> (63 - (item->end - 1) % 64) : mask;
}

static int32_t first_idle(Job *job, uint64_t **busy, int32_t from, int32_t to, const Item *item) {
    int32_t first = item->first / 64, last = (item->end - 1) / 64;
    uint64_t first_mask = mask_of(item, first);
    for (int32_t blob = from; blob < to; blob++) {
        if (*busy_word(busy, blob, first) & first_mask) continue;
        int32_t word = last;
        while (word > first && !(*busy_word(busy, blob, word) & mask_of(item, word))) word--;
        job->work += last - word;
        if (word == first) return blob;
    }
    return NONE;
}

/* Largest first, and equals in the order of the input. */
static const int32_t *by_size(Job *job, const Problem *problem) {
    int64_t *key = TAKE(job, int64_t, problem->count);
    for (int32_t i = 0; i < problem->count; i++) key[i] = problem->items[i].row;
    int32_t *order = sorted_indices(job, problem->count, key);
    for (int32_t i = 0; i < problem->count; i++) key[i] = -problem->items[i].size;
    sort_by(job, order, problem->count, key);
    return order;
}

/* Fill one blob at a time: each of its idle stretches takes the largest item that lies within it. */
static void fill_in_turn(Job *job, const Problem *problem, const int32_t *order, Assignment *assignment) {
    Scratch *mark = job->scratch;
    Stretch *idle = TAKE(job, Stretch, problem->sections + 2);
    Waiting *waiting = waiting_new(job, problem);
    if (waiting) waiting_fill(waiting, order);
    for (int32_t left = problem->count, depth = 0; waiting && left && !job_spend(job, 30);) {
        if (!depth) idle[depth++] = (Stretch){0, problem->sections}, assignment->count++;
        Stretch stretch = idle[--depth];
        int32_t i = waiting_take(waiting, stretch), blob = assignment->count - 1;
        if (i == NONE) continue;
        const Item *item = &problem->items[i];
        assignment->blob[i] = blob, left--;
        assignment->size[blob] = MAX(assignment->size[blob], item->size);
        if (stretch.first < item->first) idle[depth++] = (Stretch){stretch.first, item->first};
        if (item->end < stretch.end) idle[depth++] = (Stretch){item->end, stretch.end};
    }
    job_release(job, mark);
}

/* From the largest item down, each takes the smallest blob that is idle all its life. */
static void greedy_by_size(Job *job, const Problem *problem, const int32_t *order, Assignment *assignment) {
    Scratch *mark = job->scratch;
    int64_t group_words = (int64_t)(problem->sections / 64 + 1) * GROUP;
    uint64_t **busy = TAKE(job, uint64_t *, problem->count / GROUP + 1);
    int32_t *first_equal = TAKE(job, int32_t, problem->count);

    for (int32_t at = 0; at < problem->count && !job_spend(job, 20 + assignment->count / 2); at++) {
        const Item *item = &problem->items[order[at]];
        int32_t blob = NONE;
        for (int32_t to = assignment->count; to && blob == NONE; to = first_equal[to - 1])
            blob = first_idle(job, busy, first_equal[to - 1], to, item);
        if (blob == NONE) {
            blob = assignment->count;
            if (blob / GROUP * group_words > MAX_BUSY_WORDS) break;
            if (blob % GROUP == 0) busy[blob / GROUP] = TAKE(job, uint64_t, group_words), job->work += group_words;
            assignment->size[assignment->count++] = item->size;
            first_equal[blob] = blob && assignment->size[blob - 1] == item->size ? first_equal[blob - 1] : blob;
        }
        assignment->blob[order[at]] = blob;
        for (int32_t word = item->first / 64; word <= (item->end - 1) / 64; word++, job->work += 4)
            *busy_word(busy, blob, word) |= mask_of(item, word);
    }
    job_release(job, mark);
}

static int64_t total(const int64_t *sizes, int32_t count) {
    int64_t sum = 0;
    while (count) sum += sizes[--count];
    return sum;
}

static void publish(Job *job, const Problem *problem, const Assignment *assignment, int64_t *result) {
    for (int32_t i = 0; i < problem->count; i++) result[problem->items[i].row] = assignment->blob[i];
    job->progress->best = total(assignment->size, assignment->count);
    job->answered = true;
}

static bool finished(Job *job) { return job->progress->best == job->progress->bound || job_glance(job); }

static void assign(Job *job, void *argument) {
    const Request *request = argument;
    memset(request->result, 0, (size_t)request->input->count * sizeof *request->result);
    Problem problem = problem_from_input(job, request->input);
    int32_t floor_count;
    const int64_t *floors = problem_blob_floors(job, &problem, &floor_count);
    job->progress->bound = total(floors, floor_count);

    Assignment quick = assignment_new(job, &problem);
    sweep(job, &problem, &quick);
    publish(job, &problem, &quick, request->result);
    int32_t count = quick.count;
    if (finished(job)) return;

    const int32_t *order = by_size(job, &problem);
    int passes = (int64_t)problem.count * floor_count <= MAX_GREEDY_WORK ? 2 : 1;
    for (int pass = 0; pass < passes && !finished(job); pass++) {
        Assignment greedy = assignment_new(job, &problem);
        (pass ? greedy_by_size : fill_in_turn)(job, &problem, order, &greedy);
        sweep(job, &problem, &greedy); /* for what is left, if it was stopped part way */
        if (total(greedy.size, greedy.count) > job->progress->best) continue;
        publish(job, &problem, &greedy, request->result);
        count = greedy.count;
    }
    if (!finished(job)) refine_blobs(job, &problem, floors, floor_count, count, request->result);
}

int plan_blobs(const plan_input *input, double seconds, plan_progress *progress, int64_t *blob) {
    return job_run(seconds, progress, assign, &(Request){input, blob});
}
