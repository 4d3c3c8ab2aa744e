/* What the C tests share: a program's side of the simulated driver, and blocks with contents that can be checked. */
#ifndef HARNESS_H
#define HARNESS_H
#include "registry.h"
#include "relocate/api.h"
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

typedef struct {
    cp_span *span; /* NULL if the allocation failed, and then everything below does nothing */
    uint64_t address, size;
    unsigned char value;
} block;

/* Reads that were queued, and what each should give. One for each thread. */
typedef struct {
    unsigned char *seen; /* pinned */
    unsigned char expected[1 << 16];
    size_t count;
} read_log;

void configure(int devices, uint64_t capacity);
void use_device(int device);
cp_options options_for(cp_backend backend);
cp_stream new_stream(bool owned, unsigned flags);
static inline CUstream handle_of(cp_stream stream) { return (CUstream)stream.handle; }

block block_of(cp_span *span, uint64_t size);
/* The host writes pinned memory at once; device memory is written on `stream`. */
void fill(block block, cp_stream stream, bool by_host);
read_log *new_log(void);
void free_log(read_log *log);
void queue_read(read_log *log, block block, cp_stream stream);
/* Once the reads have run: how many gave the wrong value. It empties the log. */
size_t wrong_reads(read_log *log);
void order_after(cp_stream later, cp_stream earlier);

void begin_capture(cp_stream stream, CUstreamCaptureMode mode);
/* NULL if the capture was ruined. */
CUgraphExec end_capture(cp_stream stream);

/* Prints the simulator's violations, and returns their number. */
int report_violations(void);
void check_pool(cp_pool *pool);
uint64_t next_random(uint64_t *state);

#endif
