/* Recording, as Python reaches it. Functions that return an int return 0 or an errno value. */
#ifndef CUPOOL_RECORD_API_H
#define CUPOOL_RECORD_API_H
#include "../core/api.h"

/* A block's call site is the innermost frame of the highest rank. Stacks leave out the frames of the lowest. */
typedef enum { CP_FRAME_OMITTED, CP_FRAME_CUPY, CP_FRAME_LIBRARY, CP_FRAME_USER } cp_frame_rank;

/* Code whose file name contains `part` has this rank. The first rule that matches decides, and with none the code is
 * the user's. Rules are added before the first recording. */
int cp_sites_add_rule(const char *part, cp_frame_rank rank);
/* While the requests to keep them outnumber the others, blocks get stacks even with no recording. */
void cp_keep_stacks(bool keep);

/* The `site` that the core keeps with a block is the number of its stack. Names have the form "file:line (function)",
 * have no control characters, are empty where there is no stack, and last as long as the process. */
typedef struct {
    const char *name;
    cp_frame_rank rank;
    uint32_t caller; /* the rest of the stack, or 0 */
} cp_frame;

const char *cp_site_name(uint32_t stack);
cp_frame cp_innermost_frame(uint32_t stack);
/* About how often the stack's line has run: the requests of its busiest instruction. It may be a few short, as CPython
 * moves some calls to another instruction once they have run several times. */
uint32_t cp_site_passes(uint32_t stack);

/* A recording can work out its own peaks, with no file. */
typedef struct cp_usage cp_usage;

typedef struct {
    int64_t live_bytes, held_bytes, host_bytes; /* the peak of each, over all devices together */
    int64_t start_bytes, end_bytes;             /* live when the recording began, and when it ended */
} cp_peaks;

typedef struct {
    int64_t bytes, blocks;
} cp_amount;

/* Without `count_earlier`, it ignores the blocks that were live when the recording began. NULL for lack of memory. */
cp_usage *cp_usage_new(bool count_earlier);
void cp_usage_delete(cp_usage *usage);
cp_peaks cp_usage_peaks(const cp_usage *usage);
/* The first stack numbered `from` or more that had live blocks at the peak, or -1. */
int64_t cp_usage_next_stack(const cp_usage *usage, uint32_t from, cp_amount *amount);

typedef struct {
    int trace; /* a descriptor to append rows to, or -1 */
    bool gzip;
    const char *name; /* of the trace, for the warning that it stopped */
    cp_usage *usage;  /* or NULL. It is the recorder's until that has stopped. */
    int ledger;       /* a descriptor to append `usage` to at the end, or -1 */
    bool sites;
    bool flush_on_sigterm;
    double time_of_day; /* now, in seconds */
} cp_recorder_options;

typedef struct cp_recorder cp_recorder;

/* Lists the live blocks of `pools`, then records every device pool. The descriptors stay the caller's to close.
 * ELIBACC means that zlib is missing. */
int cp_recorder_start(const cp_recorder_options *options, cp_pool **pools, size_t count, cp_recorder **recorder);
/* Writes what is left and ends the recorder. Returns the error that stopped the trace early, if one did. */
int cp_recorder_stop(cp_recorder *recorder, uint64_t *rows);
/* The request that a pool last refused this thread has failed for good. */
void cp_record_failure(void);

typedef struct {
    uint64_t served, failed;
} cp_requests;

cp_requests cp_recorder_requests(cp_recorder *recorder);

/* Once Python has shut down, appends a failing exit status to `ledger`. Then, unless `reporter` is 0, writes a line to
 * `gate` and waits for that child process to end. A process calls this at most once. */
int cp_report_exit(int ledger, int reporter, int gate);

#endif
