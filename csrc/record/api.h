/* Recording, as Python reaches it. Functions that return an int return 0 or an errno value. */
#ifndef CUPOOL_RECORD_API_H
#define CUPOOL_RECORD_API_H
#include "../core/api.h"

/* A block's call site is the innermost frame of the highest rank. */
typedef enum { CP_FRAME_HIDDEN, CP_FRAME_LIBRARY, CP_FRAME_USER } cp_frame_rank;

/* Code whose file name contains `part` has this rank. The first rule that matches decides, and with none the code is
 * the user's. Rules are added before the first recording. */
int cp_sites_add_rule(const char *part, cp_frame_rank rank);
/* "file:line (function)", with no control characters, or "" for 0. Names last as long as the process. */
const char *cp_site_name(uint32_t site);

typedef struct {
    int trace; /* a descriptor to append rows to, or -1 */
    bool gzip;
    const char *name; /* of the trace, for the warning that it stopped */
    int usage;        /* a descriptor to append the process's peaks to at the end, or -1 */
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
uint64_t cp_recorder_failures(cp_recorder *recorder);

/* Once Python has shut down, appends a failing exit status to `ledger`. Then, unless `reporter` is 0, writes a line to
 * `gate` and waits for that child process to end. A process calls this at most once. */
int cp_report_exit(int ledger, int reporter, int gate);

#endif
