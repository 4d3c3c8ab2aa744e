/* The inner loops of the file reader. cffi reads this file too, without its # lines. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Splitting ---- */

typedef struct {
    int32_t start, end; /* in a text */
} cell;

/* The common case of CSV: each line is empty or has `width` cells, and no cell has a quote or line end within quotes.
 * Fills cells[column * room + row] and lines[row], and returns the rows; or -1, and Python's csv module takes over. */
int64_t split_rows(const char *text, size_t size, char separator, size_t width, size_t room, cell *cells,
                   int32_t *lines);
/* Numbers the different texts as they first appear, and notes the rows where they do. Returns how many there are, or
 * -1 for lack of memory. */
int64_t label_cells(const char *text, const cell *cells, size_t count, int32_t *labels, int32_t *firsts);

/* ---- Cells ----
 * These read only the spelling that programs write, and set odd[i] for any other: Python then reads that cell, or
 * explains what is wrong with it. */

void parse_decimal(const char *text, const cell *cells, size_t count, int64_t *values, bool *odd);
void parse_hex(const char *text, const cell *cells, size_t count, uint64_t *values, bool *odd);
/* HH:MM:SS.fraction as seconds, or a plain number as it stands. */
void parse_time(const char *text, const cell *cells, size_t count, double *values, bool *odd);

/* ---- Pairing ----
 * Joins each free to its allocation. Memory grows with the blocks alive at once, not with the trace. */

enum event_kind {
    EVENT_ALLOCATE,
    EVENT_FREE,
    EVENT_FAILURE,
    EVENT_EARLIER,     /* an allocation from before the recording, listed at its start */
    EVENT_FREE_EARLIER /* output only: the free of a block whose allocation the trace lacks */
};

typedef struct {
    uint64_t pointer;
    int64_t size;
    int64_t block; /* blocks are numbered as they first appear */
    double time;
    int32_t stack;
    int32_t stream;
    int32_t row; /* of the input batch */
    int16_t device;
    int8_t kind;
    bool displaced; /* it took the address of a live block, whose free may be logged late */
} trace_event;

enum oddity { ODD_EARLIER, ODD_REUSED, ODD_FREED_TWICE, ODD_SIZE, ODDITIES };

typedef struct {
    trace_event *live; /* the allocations of the live blocks, in no order */
    size_t live_count;
    size_t live_room;
    uint32_t *index; /* linear probing; 1 + a position in live, or 0. index_size >= 2 * live_count */
    size_t index_size;
    uint64_t *freed; /* a direct-mapped cache of freed pointers: tells a second free from an earlier block's */
    int64_t blocks;
    int64_t empty_blocks;
    int64_t bytes; /* live now, plus all earlier blocks: bounds every sum that Python takes in 64 bits */
    int64_t odd_count[ODDITIES];
    int32_t odd_row[ODDITIES]; /* where each was first seen, in that call's batch */
} pairing;

enum pairing_error { PAIRING_NO_MEMORY = -1, PAIRING_OVERFLOW = -2 };

pairing *pairing_new(void);
void pairing_delete(pairing *self);
/* Writes up to 2 * count events, and returns how many, or an error. A free takes its block's size and stack.
 * Blocks of no bytes and repeated frees are left out, and a free is added where an address is reused without one. */
int64_t pairing_feed(pairing *self, const trace_event *in, size_t count, trace_event *out);

/* ---- Pickles ---- */

/* The offset of the first opcode that plain data does not need, or that would make the unpickler reserve memory out
 * of proportion to the file; `size` if there is none. `whole` gets the length of the complete opcodes before it,
 * and `ended` whether the pickle ends there. */
size_t pickle_check(const uint8_t *data, size_t size, size_t *whole, bool *ended);
