/* Local search over blob plans.
 *
 * Two blobs can exchange their members between any two moments at which both are idle, and the plan stays valid. An
 * attempt gives every blob a cap, some of them below its size, and makes such exchanges to clear the items that exceed
 * their cap. An item that stays in excess gains weight, until it pays to displace others. An attempt that does not
 * lower the total is undone. */
#include "blobs.h"

enum { CANDIDATES = 24, MOST_STIRS = 8, STEPS = 300, MAX_HISTORY = 1 << 20 };

typedef struct {
    int32_t *members; /* in time order */
    int32_t count, room;
    int64_t size, cap;
} Blob;

/* Members [from[k], to[k]) of blob[k] go to the other blob. */
typedef struct {
    int32_t blob[2], from[2], to[2];
} Exchange;

typedef struct {
    Job *job;
    const Item *items;
    const int64_t *floors;
    int32_t floor_count, count;
    Blob *blobs;
    int64_t total, *result, *key;
    int32_t *by_size, *home, *spare;
    float *weight;
    bool by_bytes; /* whether an item's penalty grows with its excess; this and `stirs` vary between attempts */
    int stirs;
    int32_t *excess, excess_count; /* holds every item over its cap, and some that no longer are */
    bool *listed;
    Exchange *history; /* since the best plan, each as its own inverse */
    int32_t history_count, history_room;
} Search;

static void reserve(Job *job, Blob *blob, int32_t count) {
    if (count <= blob->room) return;
    int32_t *members = TAKE(job, int32_t, blob->room = 2 * count);
    if (blob->count) memcpy(members, blob->members, (size_t)blob->count * sizeof *members);
    blob->members = members;
}

/* The first member that ends after `section` starts. */
static int32_t locate(const Search *search, const Blob *blob, int32_t section) {
    int32_t from = 0;
    for (int32_t to = blob->count; from < to;) {
        int32_t middle = (from + to) / 2;
        if (search->items[blob->members[middle]].end <= section)
            from = middle + 1;
        else
            to = middle;
    }
    return from;
}

static float penalty(const Search *search, int32_t item, const Blob *blob) {
    int64_t over = search->items[item].size - blob->cap;
    return over > 0 ? search->weight[item] * (search->by_bytes ? (float)over : 1) : 0;
}

/* The least exchange that moves `item` to the blob `other`, and what it adds to the penalty. */
static double chain(Search *search, int32_t item, int32_t other, Exchange *exchange) {
    int32_t first = search->items[item].first, end = search->items[item].end;
    *exchange = (Exchange){.blob = {search->home[item], other}};
    for (int k = 0; k < 2; k++)
        exchange->from[k] = exchange->to[k] = locate(search, &search->blobs[exchange->blob[k]], first);
    double change = 0;
    for (int k = 0, idle = 0; idle < 2; k ^= 1, idle++) {
        const Blob *blob = &search->blobs[exchange->blob[k]], *target = &search->blobs[exchange->blob[k ^ 1]];
        for (;; idle = 0) {
            int32_t member, *from = &exchange->from[k], *to = &exchange->to[k];
            if (*to < blob->count && search->items[blob->members[*to]].first < end)
                member = blob->members[(*to)++];
            else if (*from && search->items[blob->members[*from - 1]].end > first)
                member = blob->members[--*from];
            else
                break;
            first = MIN(first, search->items[member].first), end = MAX(end, search->items[member].end);
            change += penalty(search, member, target) - penalty(search, member, blob);
            search->job->work += 3;
        }
    }
    search->job->work += 20;
    return change;
}

static void note_excess(Search *search, int32_t item) {
    if (search->listed[item] || search->items[item].size <= search->blobs[search->home[item]].cap) return;
    search->listed[item] = true;
    search->excess[search->excess_count++] = item;
}

static int64_t largest(const Search *search, const int32_t *members, int32_t count) {
    int64_t size = 0;
    for (int32_t i = 0; i < count; i++) size = MAX(size, search->items[members[i]].size);
    search->job->work += count / 2;
    return size;
}

static void splice(Search *search, int32_t id, int32_t from, int32_t to, const int32_t *incoming, int32_t count) {
    Blob *blob = &search->blobs[id];
    int64_t lost = largest(search, blob->members + from, to - from), gained = largest(search, incoming, count);
    reserve(search->job, blob, blob->count + count - (to - from));
    memmove(blob->members + from + count, blob->members + to, (size_t)(blob->count - to) * sizeof *incoming);
    memcpy(blob->members + from, incoming, (size_t)count * sizeof *incoming);
    blob->count += count - (to - from);
    for (int32_t i = 0; i < count; i++) search->home[incoming[i]] = id, note_excess(search, incoming[i]);
    search->total -= blob->size;
    blob->size =
        lost == blob->size && gained < lost ? largest(search, blob->members, blob->count) : MAX(blob->size, gained);
    search->total += blob->size;
    search->job->work += 10 + blob->count / 32;
}

/* Make the exchange, and return the one that undoes it. */
static Exchange swap(Search *search, Exchange e) {
    int32_t count[2] = {e.to[0] - e.from[0], e.to[1] - e.from[1]};
    memcpy(search->spare, search->blobs[e.blob[0]].members + e.from[0], (size_t)count[0] * sizeof *search->spare);
    splice(search, e.blob[0], e.from[0], e.to[0], search->blobs[e.blob[1]].members + e.from[1], count[1]);
    splice(search, e.blob[1], e.from[1], e.to[1], search->spare, count[0]);
    e.to[0] = e.from[0] + count[1], e.to[1] = e.from[1] + count[0];
    return e;
}

static void keep(Search *search) {
    for (int32_t id = 0; id < search->count; id++) {
        const Blob *blob = &search->blobs[id];
        for (int32_t i = 0; i < blob->count; i++) search->result[search->items[blob->members[i]].row] = id;
        search->job->work += 1 + blob->count;
    }
    search->job->progress->best = search->total;
}

static void make(Search *search, Exchange exchange) {
    if (search->history_count == search->history_room) {
        Exchange *history = TAKE(search->job, Exchange, search->history_room = 2 * search->history_room + 256);
        if (search->history_count) memcpy(history, search->history, (size_t)search->history_count * sizeof *history);
        search->history = history;
    }
    search->history[search->history_count++] = swap(search, exchange);
}

/* How many blobs have a cap that takes `size`. Caps fall along by_size. */
static int32_t takers(const Search *search, int64_t size) {
    int32_t from = 0;
    for (int32_t to = search->count; from < to;) {
        int32_t middle = (from + to) / 2;
        if (search->blobs[search->by_size[middle]].cap >= size)
            from = middle + 1;
        else
            to = middle;
    }
    return from;
}

/* Move an item that is alive at the same time as `stuck`, if that costs nothing, so that new exchanges open. */
static void stir(Search *search, const Item *stuck) {
    Job *job = search->job;
    int32_t among = job_below(job, 2) ? search->count : takers(search, stuck->size);
    const Blob *blob = &search->blobs[search->by_size[job_below(job, among)]];
    int32_t at = locate(search, blob, stuck->first + job_below(job, stuck->end - stuck->first));
    at += job_below(job, 3) - 1;
    if (at < 0 || at >= blob->count) return;
    int32_t item = blob->members[at], other = search->by_size[job_below(job, takers(search, search->items[item].size))];
    Exchange exchange;
    if (other != search->home[item] && chain(search, item, other, &exchange) <= 0) make(search, exchange);
}

static void step(Search *search) {
    Job *job = search->job;
    int32_t at = job_below(job, search->excess_count), item = search->excess[at];
    if (search->items[item].size <= search->blobs[search->home[item]].cap) {
        search->listed[item] = false;
        search->excess[at] = search->excess[--search->excess_count];
        return;
    }
    int32_t choices = takers(search, search->items[item].size), start = job_below(job, choices);
    Exchange best = {0}, exchange;
    double least = 1;
    for (int32_t i = 0; i < MIN(choices, CANDIDATES); i++) {
        int32_t other = search->by_size[choices > CANDIDATES ? job_below(job, choices) : (start + i) % choices];
        double change = chain(search, item, other, &exchange);
        if (change < least) least = change, best = exchange;
    }
    if (least <= 0) make(search, best);
    if (least < 0) return;
    search->weight[item] += 1;
    for (int i = 0; i < search->stirs; i++) stir(search, &search->items[item]);
}

static int64_t floor_at(const Search *search, int32_t rank) {
    return rank < search->floor_count ? search->floors[rank] : 0;
}

/* Lower the caps of one blob, or of a run of them, towards their floors. */
static void set_caps(Search *search) {
    Job *job = search->job;
    for (int32_t id = 0; id < search->count; id++) search->key[id] = -(search->blobs[id].cap = search->blobs[id].size);
    sort_by(job, search->by_size, search->count, search->key);
    int32_t loose = 0;
    for (int32_t rank = 0; rank < search->count; rank++)
        if (search->blobs[search->by_size[rank]].size > floor_at(search, rank)) search->spare[loose++] = rank;
    int32_t from = job_below(job, 8) ? job_below(job, loose) : 0, run = job_below(job, 2) ? 1 : 1 << job_below(job, 8);
    for (int32_t i = from; i < MIN(loose, from + run); i++) {
        int32_t rank = search->spare[i];
        Blob *blob = &search->blobs[search->by_size[rank]];
        int64_t next = rank + 1 < search->count ? search->blobs[search->by_size[rank + 1]].size : 0;
        blob->cap = run == 1 && job_below(job, 2) ? MAX(floor_at(search, rank), MIN(next, blob->size - 1))
                                                  : floor_at(search, rank);
        for (int32_t at = 0; at < blob->count; at++) note_excess(search, blob->members[at]);
        job->work += blob->count;
    }
    for (int32_t id = 0; id < search->count; id++) search->key[id] = -search->blobs[id].cap;
    sort_by(job, search->by_size, search->count, search->key);
}

static void attempt(Search *search, int32_t item_count) {
    Job *job = search->job;
    set_caps(search);
    search->by_bytes = job_below(job, 2);
    search->stirs = job_below(job, 2) ? 0 : 1 + job_below(job, MOST_STIRS);
    for (int32_t i = 0; i < item_count; i++) search->weight[i] = 1;
    int64_t best = search->total, steps = ((int64_t)STEPS + 8 * search->excess_count)
                                          << __builtin_ctz(job_below(job, 1 << 30) | 1 << 10);
    int32_t kept = search->history_count = 0;
    while (search->excess_count && steps-- && search->history_count < MAX_HISTORY && !job_spend(job, 10)) {
        step(search);
        if (search->total <= best) best = search->total, kept = search->history_count;
    }
    while (search->history_count > kept) swap(search, search->history[--search->history_count]);
    while (search->excess_count) search->listed[search->excess[--search->excess_count]] = false;
    if (search->total < job->progress->best) keep(search);
}

void refine_blobs(Job *job, const Problem *problem, const int64_t *floors, int32_t floor_count, int32_t count,
                  int64_t *result) {
    int32_t items = problem->count;
    count = MIN(count + 1, items); /* an empty blob lets a small item step aside */
    Search search = {.job = job, .items = problem->items, .floors = floors, .floor_count = floor_count, .count = count};
    search.result = result, search.blobs = TAKE(job, Blob, count), search.key = TAKE(job, int64_t, count);
    search.by_size = sorted_indices(job, count, NULL), search.weight = TAKE(job, float, items);
    search.home = TAKE(job, int32_t, items), search.spare = TAKE(job, int32_t, items);
    search.excess = TAKE(job, int32_t, items), search.listed = TAKE(job, bool, items);
    for (int32_t id = 0; id < count; id++) reserve(job, &search.blobs[id], 1);
    for (int32_t i = 0; i < items; i++) {
        Blob *blob = &search.blobs[search.home[i] = (int32_t)result[problem->items[i].row]];
        reserve(job, blob, blob->count + 1);
        blob->members[blob->count++] = i;
        blob->size = MAX(blob->size, problem->items[i].size);
    }
    for (int32_t id = 0; id < count; id++) search.total += search.blobs[id].size;
    while (search.total > job->progress->bound && !job_spend(job, items / 4)) attempt(&search, items);
}
