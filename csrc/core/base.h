/* Errors, host memory and the identity of the process and thread. */
#ifndef CUPOOL_BASE_H
#define CUPOOL_BASE_H
#include "api.h"

#include <stdatomic.h>

#define CP_MIB ((uint64_t)1 << 20)
#define CP_HUGE_PAGE (2 * CP_MIB)
#define CP_MIN(a, b) ((a) < (b) ? (a) : (b))
#define CP_MAX(a, b) ((a) > (b) ? (a) : (b))
#define CP_TRY(call)                                                                                                   \
    do {                                                                                                               \
        cp_status failure_ = (call);                                                                                   \
        if (failure_) return failure_;                                                                                 \
    } while (0)

static inline uint64_t cp_round_up(uint64_t n, uint64_t unit) { return (n + unit - 1) / unit * unit; }
static inline uint64_t cp_round_down(uint64_t n, uint64_t unit) { return n / unit * unit; }

/* Sets the text of cp_error() and returns `status`. */
__attribute__((format(printf, 2, 3))) cp_status cp_fail(cp_status status, const char *format, ...);

/* Zeroed and aligned to a cache line, or on a huge page if it is exactly one; released with free(). On failure, NULL
 * with cp_error() set. */
void *cp_new(size_t size);

/* Rises in the child at every fork. What was made under an earlier value must not be touched: its locks may be held
 * by threads that are gone. */
extern unsigned cp_generation;
cp_status cp_fail_forked(void);

/* Never 0, and unlike a pthread_t never reused. */
uint32_t cp_thread(void);

#endif
