/* What the C tests share: a program's side of the simulated driver, and blocks with contents that can be checked. */
#pragma once
#include "core/registry.h"
#include "relocate/api.h"
#include "relocate/recover.h"
#include "sim/api.h"
#include "sim/control.h"
#include "validate/validate.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
#define OK(call) CHECK(!(call))

/* Printed with a failure, to say which of many runs it was. */
extern char doing[160];
_Noreturn void give_up(const char *file, int line, const char *what);
uint64_t next_random(uint64_t *state);

/* A program with several cases runs the one that its first argument names. */
typedef struct {
    const char *name;
    void (*run)(void);
} test_case;
#define CASE(function) ((test_case){#function, function})
test_case find_case(const test_case *cases, size_t count, const char *name);

/* The simulator */

void configure(int devices, uint64_t capacity);
#define SET_OPTION(name, value)                                                                                        \
    do {                                                                                                               \
        struct cusim_options changed_;                                                                                 \
        cusim_get_options(&changed_);                                                                                  \
        changed_.name = (value);                                                                                       \
        OK(cusim_configure(&changed_));                                                                                \
    } while (0)
void use_device(int device);
struct cusim_stats stats(void);
/* Prints the simulator's violations, and returns their number. */
int report_violations(void);
/* The driver has got back all that it gave out since. */
void check_no_leak(struct cusim_stats before);

/* From now on `before` sees each driver call that the core makes, and none of the program's. If it gives an error,
 * that is the call's result. Each host allocation is shown too, under this name. */
void intercept(int (*before)(const char *call));
extern const char HOST_ALLOCATION[];

/* Streams */

static const cp_stream_name LEGACY = {.lasting = true};
static const cp_stream_name PER_THREAD = {.handle = CU_STREAM_PER_THREAD_HANDLE, .lasting = true};
static const cp_stream_name ANY_STREAM = {.any_stream = true};
enum { BORROWED, LASTING };

/* A non-blocking stream of the current device. */
cp_stream_name new_stream(bool lasting);
void destroy_stream(cp_stream_name stream);
static inline CUstream handle_of(cp_stream_name stream) { return (CUstream)stream.handle; }
void order_after(cp_stream_name later, cp_stream_name earlier);
/* Runs the stream's work, and only as much of other streams' as that waits for. */
void finish(cp_stream_name stream);

/* If it cannot be announced, it does not begin. */
cp_status begin_capture(cp_stream_name stream, CUstreamCaptureMode mode, uint64_t group);
/* NULL if the capture was spoiled. */
CUgraphExec end_capture(cp_stream_name stream);

/* Pools and blocks */

cp_options options_for(cp_backend backend);
cp_pool *open_pool(cp_options options);
/* It must be the one that was opened last. */
void close_pool(cp_pool *pool);
void check_pool(cp_pool *pool);
cp_counters counters_of(cp_pool *pool);

typedef struct {
    cp_block *record; /* NULL if the allocation failed. Then its size is 0, and all that follows does nothing */
    uint64_t address, size;
    unsigned char value;
    cp_status status;
} block;

/* Allocates as CuPy's hook does, and writes a value of its own to the block: on `stream`, or at once if it is pinned.
 */
block allocate(cp_pool *pool, cp_stream_name stream, uint64_t size);
void release(cp_pool *pool, block block, cp_stream_name stream);
/* The same for a thread that is not known to be the program's, and so names no stream. */
void release_blindly(cp_pool *pool, block block);

/* Reads that were queued, and what each should give. One for each thread. */
typedef struct {
    unsigned char *seen; /* pinned */
    unsigned char expected[1 << 16];
    size_t count;
} read_log;

read_log *new_log(void);
void free_log(read_log *log);
void queue_read(read_log *log, block block, cp_stream_name stream);
/* Once the reads have run: how many gave the wrong value. It empties the log. */
size_t wrong_reads(read_log *log);
