/* Errors, host memory and the identity of the process and thread. */
#pragma once
#include "api.h"

#include <pthread.h>
#include <stdatomic.h>

#define CP_MIB ((uint64_t)1 << 20)
#define CP_PAGE (2 * CP_MIB) /* of the GPU, and a huge page of the host */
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

/* An invariant of cupool's own. The tests' builds check it, and no caller's mistake can break it. */
#ifdef CP_ASSERTIONS
#include <assert.h>
#define CP_ASSERT(condition) assert(condition)
#else
#define CP_ASSERT(condition) ((void)0)
#endif

/* Holds the mutex until the enclosing block ends. */
#define CP_LOCK(mutex)                                                                                                 \
    __attribute__((cleanup(cp_unlock))) pthread_mutex_t *locked_ = (mutex);                                            \
    pthread_mutex_lock(locked_)
static inline void cp_unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

enum { CP_MAX_DEVICES = 64, CP_UNKNOWN_DEVICE = -2 };

static inline uint64_t cp_bit(int device) { return (uint64_t)1 << device; }
/* a - b, or 0 if b is larger. */
static inline uint64_t cp_excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
static inline uint64_t cp_round_up(uint64_t n, uint64_t unit) { return (n + unit - 1) / unit * unit; }
static inline uint64_t cp_round_down(uint64_t n, uint64_t unit) { return n / unit * unit; }

/* Sets the text of cp_error() and returns `status`. */
__attribute__((format(printf, 2, 3))) cp_status cp_fail(cp_status status, const char *format, ...);

/* Copies the text of cp_error(), which the next call may replace. */
enum { CP_MESSAGE_BYTES = 384 };
void cp_save_error(char text[CP_MESSAGE_BYTES]);

static inline bool cp_is_shortage(cp_status status) {
    return status == CP_NO_MEMORY || status == CP_TOO_LARGE || status == CP_UNSUPPORTED;
}

/* Zeroed and aligned to a pair of cache lines, or on a huge page if it is exactly one; released with free(). On
 * failure, NULL with cp_error() set. */
void *cp_new(size_t size);

/* Rises in the child at every fork. What was made under an earlier value must not be touched: its locks may be held
 * by threads that are gone. */
extern unsigned cp_generation;
cp_status cp_fail_forked(void);

/* What is known of the calling thread. */
typedef struct {
    uint32_t serial;  /* never 0, and unlike a pthread_t never reused */
    uint64_t devices; /* one bit for each device that it has allocated on */
    /* It is known to be one of the program's own. Any other may be the driver's, running a host callback. */
    bool may_call_cuda;
} cp_thread_info;
cp_thread_info *cp_this_thread(void);
static inline uint32_t cp_thread(void) { return cp_this_thread()->serial; }
static inline bool cp_may_call_cuda(void) { return cp_this_thread()->may_call_cuda; }
