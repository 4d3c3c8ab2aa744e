#include "usage.h"

#include "sites.h"
#include "writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    int64_t bytes, blocks;
} amount;

typedef struct {
    int64_t live, peak_live, held, peak_held;
} level;

/* A site's amount at the peak is `at_peak` if its `peak_number` is the current one. If not, it has not changed since
 * the peak, and is `now`. */
typedef struct {
    amount now, at_peak;
    uint64_t peak_number;
} site_use;

struct cp_usage {
    level total, devices[UINT8_MAX + 1];
    uint64_t peak_number, allocations, failures;
    cp_row first_failure;
    int64_t live_at_first_failure;
    uint32_t site_count;
    site_use sites[CP_MAX_SITES];
};

cp_usage *cp_usage_new(void) { return calloc(1, sizeof(cp_usage)); }

static void change(level *level, int64_t live, int64_t held) {
    level->live += live;
    level->held += held;
    level->peak_live = CP_MAX(level->peak_live, level->live);
    level->peak_held = CP_MAX(level->peak_held, level->held);
}

void cp_usage_add(cp_usage *usage, const cp_row *rows, size_t count) {
    for (const cp_row *row = rows; row < rows + count; row++) {
        level *device = &usage->devices[row->device];
        int64_t blocks = row->action == CP_ALLOCATED ? 1 : row->action == CP_FREED ? -1 : 0;
        int64_t bytes = blocks ? blocks * (int64_t)row->size : 0, growth = (int64_t)row->held - device->held;
        usage->allocations += blocks > 0;
        if (!blocks && !usage->failures++) usage->first_failure = *row, usage->live_at_first_failure = device->live;

        site_use *site = &usage->sites[row->site];
        usage->site_count = CP_MAX(usage->site_count, row->site + 1);
        if (site->peak_number != usage->peak_number) site->at_peak = site->now, site->peak_number = usage->peak_number;
        site->now.bytes += bytes;
        site->now.blocks += blocks;
        usage->peak_number += usage->total.live + bytes > usage->total.peak_live;
        change(&usage->total, bytes, growth);
        change(device, bytes, growth);
    }
}

void cp_usage_write(const cp_usage *usage, int descriptor) {
    char *text;
    size_t length;
    FILE *lines = open_memstream(&text, &length);
    if (!lines) return;
    int pid = getpid();
    const level *total = &usage->total;
    fprintf(lines, "%d\ttotal\t%" PRId64 "\t%" PRId64 "\t%" PRId64 "\t%" PRIu64 "\n", pid, total->peak_live,
            total->peak_held, total->live, usage->allocations);
    for (int number = 0; number <= UINT8_MAX; number++) {
        const level *device = &usage->devices[number];
        if (device->peak_live)
            fprintf(lines, "%d\tdevice\t%d\t%" PRId64 "\t%" PRId64 "\t%" PRId64 "\n", pid, number, device->peak_live,
                    device->peak_held, device->live);
    }
    if (usage->failures)
        fprintf(lines, "%d\tfailure\t%" PRIu64 "\t%" PRId64 "\t%s\n", pid, usage->first_failure.size,
                usage->live_at_first_failure, cp_site_name(usage->first_failure.site));
    for (uint32_t number = 0; number < usage->site_count; number++) {
        const site_use *site = &usage->sites[number];
        amount held = site->peak_number == usage->peak_number ? site->at_peak : site->now;
        if (held.bytes > 0)
            fprintf(lines, "%d\tsite\t%" PRId64 "\t%" PRId64 "\t%s\n", pid, held.bytes, held.blocks,
                    cp_site_name(number));
    }
    if (!fclose(lines)) cp_write_all(descriptor, text, length);
    free(text);
}
