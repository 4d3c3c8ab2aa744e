/* The heap against a model that keeps one entry for each unit of address, and finds the best fit by looking at all. */
#include "harness.h"

enum { SEGMENTS = 4, LENGTH = 300, UNITS = SEGMENTS * LENGTH, LISTS = 3, LIVE = -1, ABSENT = -2 };

static cp_heap heap;
static cp_free_list lists[LISTS];
static int list_at[UNITS];
static uint64_t tick_at[UNITS], unit, seed;
static cp_span *live_at[UNITS];

/* The segments touch, so only their edges keep ranges from merging across them. */
static uint64_t address_of(int at) { return ((uint64_t)1 << 20) + (uint64_t)at * unit; }
static cp_zone zone_of(int at) { return at < 2 * LENGTH ? CP_TINY : CP_ON_HOST; }
static int below(int bound) { return (int)(next_random(&seed) % (uint64_t)bound); }

static int run_end(int at) {
    int end = at + 1;
    while (end % LENGTH && list_at[end] == list_at[at]) end++;
    return end;
}

static int run_start(int at) {
    while (at % LENGTH && list_at[at - 1] == list_at[at]) at--;
    return at;
}

static void mark(int start, int end, int list, uint64_t tick) {
    for (int at = start; at < end; at++) list_at[at] = list, tick_at[at] = tick;
    if (list < 0) return;
    start = run_start(start), end = run_end(start);
    for (int at = start; at < end; at++) tick = CP_MAX(tick, tick_at[at]);
    for (int at = start; at < end; at++) tick_at[at] = tick;
}

static cp_span *range_at(int at) {
    int start = run_start(at), list = list_at[at];
    uint64_t size = (uint64_t)(run_end(at) - start) * unit;
    cp_span *span = cp_list_find(&lists[list], zone_of(at), size, address_of(start));
    CHECK(span && span->address == address_of(start) && span->size == size && span->freed_at == tick_at[at]);
    return span;
}

static void take(cp_span *from, int start, int length) {
    cp_span *span = live_at[start] = cp_heap_take(&heap, from, address_of(start), (uint64_t)length * unit);
    CHECK(span->address == address_of(start) && span->size == (uint64_t)length * unit && cp_is_taken(span));
    mark(start, start + length, LIVE, 0);
}

static void take_best_fit(void) {
    int list = below(LISTS), length = 1 + below(1 << below(8)), best = -1;
    cp_zone zone = zone_of(below(UNITS));
    for (int at = 0; at < UNITS; at = run_end(at))
        if (list_at[at] == list && zone_of(at) == zone && run_end(at) - at >= length &&
            (best < 0 || run_end(at) - at < run_end(best) - best))
            best = at;
    cp_span *span = cp_list_find(&lists[list], zone, (uint64_t)length * unit, 0);
    CHECK(span == (best < 0 ? NULL : range_at(best)));
    if (span) take(span, best, length);
}

static void descend(void) {
    int list = below(LISTS), ranges = 0;
    cp_zone zone = zone_of(below(UNITS));
    for (int at = 0; at < UNITS; at = run_end(at)) ranges += list_at[at] == list && zone_of(at) == zone;
    const cp_span *last = NULL;
    for (const cp_span *range; (range = cp_list_descend(&lists[list], zone, last)); last = range, ranges--) {
        CHECK(range->list == &lists[list] && range == range_at((int)((range->address - address_of(0)) / unit)));
        CHECK(!last || range->size < last->size || (range->size == last->size && range->address < last->address));
    }
    CHECK(!ranges);
}

/* Whether the range that starts here starts a segment, or has a multiple of the page within it or at either end. */
static bool is_at_border(int start) {
    if (list_at[start] < 0) return false;
    return start % LENGTH == 0 || cp_round_up(address_of(start), CP_PAGE) <= address_of(run_end(start));
}

static void find_by_address(int at) {
    int start = run_start(at), next = start;
    while (next < UNITS && !is_at_border(next)) next = run_end(next);
    CHECK(cp_heap_range_at(&heap, address_of(at)) == (next == start ? range_at(start) : NULL));
    CHECK(cp_heap_range_from(&heap, address_of(at)) == (next < UNITS ? range_at(next) : NULL));
}

static void split(int start) {
    int length = live_at[start] ? (int)(live_at[start]->size / unit) : 0;
    if (length < 2) return;
    int cut = start + 1 + below(length - 1);
    live_at[cut] = cp_heap_split(&heap, live_at[start], address_of(cut));
    CHECK(cp_end(live_at[start]) == address_of(cut) && cp_end(live_at[cut]) == address_of(start + length));
    CHECK(live_at[start]->next_piece == live_at[cut] && cp_is_taken(live_at[cut]));
}

static void take_across_lists(void) {
    int start = below(UNITS), end = start + 1;
    if (list_at[start] < 0) return;
    while (end % LENGTH && list_at[end] >= 0 && below(16)) end++;
    take(range_at(start), start, end - start);
}

static void put(int from) {
    while (from < UNITS && !live_at[from]) from++;
    if (from == UNITS) return;
    int list = below(LISTS);
    uint64_t tick = (uint64_t)below(100);
    mark(from, from + (int)(live_at[from]->size / unit), list, tick);
    cp_span *range = cp_heap_put(&heap, live_at[from], &lists[list], tick);
    CHECK(range == range_at(from));
    live_at[from] = NULL;
}

static void transfer(int from, int to, uint64_t until) {
    cp_heap_transfer(&heap, &lists[from], until, &lists[to]);
    for (int at = 0; at < UNITS; at = run_end(at))
        if (list_at[at] == from && tick_at[at] <= until) mark(at, run_end(at), to, tick_at[at]);
}

static void add_or_remove(int start) {
    if (list_at[start] == ABSENT) {
        cp_heap_add(&heap, address_of(start), LENGTH * unit, zone_of(start), &lists[0]);
        mark(start, start + LENGTH, 0, 0);
    } else if (list_at[start] != LIVE) {
        CHECK(cp_is_whole_segment(range_at(start)) == (run_end(start) == start + LENGTH));
        if (!cp_is_whole_segment(range_at(start))) return;
        cp_heap_remove(&heap, cp_heap_take(&heap, range_at(start), address_of(start), LENGTH * unit));
        mark(start, start + LENGTH, ABSENT, 0);
    }
}

static void compare(void) {
    uint64_t bytes[LISTS] = {0};
    for (int at = 0; at < UNITS; at = run_end(at))
        if (list_at[at] >= 0) bytes[range_at(at)->list - lists] += range_at(at)->size;
    CHECK(!cp_heap_check(&heap));
    for (int list = 0; list < LISTS; list++) CHECK(lists[list].bytes == bytes[list]);
    for (int list = 0; list < LISTS; list++) CHECK(!cp_list_check(&lists[list]));
}

int main(void) {
    /* From sizes that have a class each, through many sizes to a class, to those beyond the last class. */
    static const uint64_t units[] = {512, 3 * 512, 64 << 10, CP_MIB + 512, CP_MIB << 15, CP_MIB << 22};
    for (size_t round = 0; round < COUNT(units); round++) {
        unit = units[round];
        cp_heap_init(&heap);
        mark(0, UNITS, ABSENT, 0);
        for (int step = 0; step < 4000; step++) {
            snprintf(doing, sizeof doing, "Round %zu, step %d", round, step);
            OK(cp_heap_reserve(&heap, 2));
            int choice = below(100), list = below(LISTS);
            if (choice < 35)
                take_best_fit();
            else if (choice < 43)
                take_across_lists();
            else if (choice < 53)
                split(below(UNITS));
            else if (choice < 94)
                put(below(UNITS));
            else if (choice < 96)
                transfer(list, (list + 1) % LISTS, (uint64_t)below(100));
            else
                add_or_remove(below(SEGMENTS) * LENGTH);
            if (step % 4 == 0) find_by_address(below(UNITS));
            if (step % 16 == 1) descend();
            if (step % 16 == 0) compare();
        }
        for (int at = 0; at < UNITS; at++) put(at);
        for (int list = 1; list < LISTS; list++) transfer(list, 0, UINT64_MAX);
        for (int start = 0; start < UNITS; start += LENGTH)
            if (list_at[start] != ABSENT) add_or_remove(start);
        compare();
        CHECK(heap.ring.next == &heap.ring);
        cp_heap_destroy(&heap);
    }
}
