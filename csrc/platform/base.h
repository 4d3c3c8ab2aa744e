/* Errors, host memory and the identity of the process and thread. */
#pragma once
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

#define CP_FOR_EACH_DEVICE(device, devices)                                                                            \
    for (int device = 0; device < CP_MAX_DEVICES && (devices) >> device; device++)                                     \
        if ((devices) >> device & 1)

enum { CP_MAX_DEVICES = 64, CP_UNKNOWN_DEVICE = -2 };

static inline uint64_t cp_bit(int device) { return (uint64_t)1 << device; }
/* a - b, or 0 if b is larger. */
static inline uint64_t cp_excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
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

/* What is known of the calling thread. */
typedef struct {
    uint32_t serial;  /* never 0, and unlike a pthread_t never reused */
    uint64_t devices; /* one bit for each device that it has allocated on */
} cp_thread_info;
cp_thread_info *cp_this_thread(void);
static inline uint32_t cp_thread(void) { return cp_this_thread()->serial; }
