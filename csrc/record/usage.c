#include "usage.h"

#include "stacks.h"
#include "writer.h"

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_LEDGER_STACKS = 10000, MAX_LEDGER_FRAMES = 5 };

typedef struct {
    int64_t now, peak;
} level;

typedef struct {
    level live, held, host;
} levels;

/* Copying every stack's amount at each new peak would be slow, so a stack saves its own at its first change after one.
 * Its amount at the peak is `at_peak` if `peak_number` is the current one, and `now` if not. */
typedef struct {
    cp_amount now, at_peak;
    uint64_t peak_number;
} stack_use;

struct cp_usage {
    bool count_earlier;
    void *ignored; /* a tsearch tree of the addresses of the earlier blocks, unless they count */
    int64_t start_bytes;
    levels total, devices[UINT8_MAX + 1];
    uint64_t peak_number, allocations, failures;
    uint32_t last_thread; /* that allocated */
    bool several_threads;
    cp_row first_failure;
    int64_t live_at_first_failure;
    uint32_t stack_count;
    stack_use stacks[CP_MAX_STACKS];
};

cp_usage *cp_usage_new(bool count_earlier) {
    cp_usage *usage = calloc(1, sizeof *usage);
    if (usage) usage->count_earlier = count_earlier;
    return usage;
}

static void free_nothing(void *address) { (void)address; }

void cp_usage_delete(cp_usage *usage) {
    if (usage) tdestroy(usage->ignored, free_nothing);
    free(usage);
}

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

/* 1 if the row adds a block, -1 if it takes one away, and 0 for a failure or a block that does not count. */
static int64_t change_in_blocks(cp_usage *usage, const cp_row *row) {
    void *address = (void *)(uintptr_t)row->address;
    if (row->action == CP_FAILED) return 0;
    if (row->action == CP_FREED) return tdelete(address, &usage->ignored, compare_addresses) ? 0 : -1;
    if (!row->earlier || usage->count_earlier) return 1;
    return tsearch(address, &usage->ignored, compare_addresses) ? 0 : 1;
}

static void raise_by(level *level, int64_t bytes) {
    level->now += bytes;
    level->peak = CP_MAX(level->peak, level->now);
}

static void change_levels(levels *levels, int64_t live, int64_t held, int64_t host) {
    raise_by(&levels->live, live);
    raise_by(&levels->held, held);
    raise_by(&levels->host, host);
}

static void change_stack(cp_usage *usage, uint32_t number, int64_t bytes, int64_t blocks) {
    stack_use *stack = &usage->stacks[number];
    usage->stack_count = CP_MAX(usage->stack_count, number + 1);
    if (stack->peak_number != usage->peak_number) {
        stack->at_peak = stack->now;
        stack->peak_number = usage->peak_number;
    }
    stack->now.bytes += bytes;
    stack->now.blocks += blocks;
}

static void count_allocation(cp_usage *usage, const cp_row *row) {
    if (usage->allocations && row->thread != usage->last_thread) usage->several_threads = true;
    usage->last_thread = row->thread;
    usage->allocations++;
}

static void add_row(cp_usage *usage, const cp_row *row) {
    levels *device = &usage->devices[row->device];
    int64_t blocks = change_in_blocks(usage, row);
    int64_t bytes = blocks ? blocks * (int64_t)row->size : 0;
    if (blocks > 0) count_allocation(usage, row);
    if (row->earlier) usage->start_bytes += bytes;
    if (row->action == CP_FAILED) {
        if (!usage->failures) {
            usage->first_failure = *row;
            usage->live_at_first_failure = device->live.now;
        }
        usage->failures++;
    }
    change_stack(usage, row->stack, bytes, blocks);
    if (usage->total.live.now + bytes > usage->total.live.peak) usage->peak_number++;
    int64_t held = (int64_t)row->held - device->held.now, host = (int64_t)row->host - device->host.now;
    change_levels(&usage->total, bytes, held, host);
    change_levels(device, bytes, held, host);
}

void cp_usage_add(cp_usage *usage, const cp_row *rows, size_t count) {
    for (size_t i = 0; i < count; i++) add_row(usage, &rows[i]);
}

cp_peaks cp_usage_peaks(const cp_usage *usage) {
    return (cp_peaks){
        .live_bytes = usage->total.live.peak,
        .held_bytes = usage->total.held.peak,
        .host_bytes = usage->total.host.peak,
        .start_bytes = usage->start_bytes,
        .end_bytes = usage->total.live.now,
    };
}

int64_t cp_usage_next_stack(const cp_usage *usage, uint32_t from, cp_amount *amount) {
    for (uint32_t number = from; number < usage->stack_count; number++) {
        const stack_use *stack = &usage->stacks[number];
        *amount = stack->peak_number == usage->peak_number ? stack->at_peak : stack->now;
        if (amount->bytes > 0) return number;
    }
    return -1;
}

/* The stack's frames of the user's own code, from the call site outwards. */
static void write_callers(FILE *ledger, int pid, uint32_t stack, int64_t bytes) {
    fprintf(ledger, "%d\tcallers\t%" PRId64, pid, bytes);
    for (int written = 0; stack && written < MAX_LEDGER_FRAMES; stack = cp_stack_at(stack).caller) {
        const cp_line *line = cp_line_at(cp_stack_at(stack).line);
        if (line->rank != CP_FRAME_USER) continue;
        fprintf(ledger, "\t%s", line->name);
        written++;
    }
    fputc('\n', ledger);
}

static void write_call_sites(const cp_usage *usage, FILE *ledger, int pid) {
    cp_amount amount, *by_line = calloc(CP_MAX_LINES, sizeof *by_line);
    if (!by_line) return;
    int64_t stack = cp_usage_next_stack(usage, 0, &amount);
    for (; stack >= 0; stack = cp_usage_next_stack(usage, (uint32_t)stack + 1, &amount)) {
        uint32_t site = cp_stack_at((uint32_t)stack).call_site;
        bool matters = amount.bytes >= usage->total.live.peak / MAX_LEDGER_STACKS;
        if (matters && cp_line_at(site)->rank == CP_FRAME_USER)
            write_callers(ledger, pid, (uint32_t)stack, amount.bytes);
        cp_amount *sum = &by_line[site];
        sum->bytes += amount.bytes;
        sum->blocks += amount.blocks;
    }
    for (uint32_t line = 0; line < CP_MAX_LINES; line++)
        if (by_line[line].bytes)
            fprintf(ledger, "%d\tsite\t%" PRId64 "\t%" PRId64 "\t%s\n", pid, by_line[line].bytes, by_line[line].blocks,
                    cp_line_at(line)->name);
    free(by_line);
}

void cp_usage_write(const cp_usage *usage, int descriptor) {
    char *text;
    size_t length;
    FILE *ledger = open_memstream(&text, &length);
    if (!ledger) return;
    int pid = getpid();
    const levels *total = &usage->total;
    fprintf(ledger, "%d\ttotal\t%" PRId64 "\t%" PRId64 "\t%" PRId64 "\t%" PRIu64 "\n", pid, total->live.peak,
            total->held.peak, total->live.now, usage->allocations);
    if (usage->several_threads) fprintf(ledger, "%d\tthreads\n", pid);
    if (total->host.peak) fprintf(ledger, "%d\thost\t%" PRId64 "\n", pid, total->host.peak);
    for (int number = 0; number <= UINT8_MAX; number++) {
        const levels *device = &usage->devices[number];
        if (device->live.peak)
            fprintf(ledger, "%d\tdevice\t%d\t%" PRId64 "\t%" PRId64 "\t%" PRId64 "\n", pid, number, device->live.peak,
                    device->held.peak, device->live.now);
    }
    if (usage->failures)
        fprintf(ledger, "%d\tfailure\t%" PRIu64 "\t%" PRId64 "\t%s\n", pid, usage->first_failure.size,
                usage->live_at_first_failure, cp_site_name(usage->first_failure.stack));
    write_call_sites(usage, ledger, pid);
    if (!fclose(ledger)) cp_write_all(descriptor, text, length);
    free(text);
}
