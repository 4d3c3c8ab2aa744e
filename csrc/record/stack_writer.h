/* Writes each stack into a trace once, at its first use. docs/traces.md describes the Stack and Frames columns. */
#ifndef CUPOOL_RECORD_STACK_WRITER_H
#define CUPOOL_RECORD_STACK_WRITER_H
#include "stacks.h"

enum {
    CP_MAX_ROW_CODE = 20 << 10, /* the source code in one row, escaped */
    CP_MAX_FRAMES_CELL = CP_MAX_STACK_TEXT + CP_MAX_ROW_CODE + 2 * CP_MAX_DEPTH + 64
};

/* What one file has so far. It starts as all zeros. */
typedef struct {
    uint32_t count;
    uint32_t numbers[CP_MAX_STACKS]; /* each stack's number in the file, or 0 if it is not there yet */
    bool has_code[CP_MAX_LINES];
} cp_stack_writer;

/* Numbers a stack that the file does not have yet, and writes its Frames cell at `at`. Returns the end of the cell. */
char *cp_put_new_stack(cp_stack_writer *writer, char *at, uint32_t stack);

#endif
