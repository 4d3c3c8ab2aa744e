/* Numbers the Python stacks that allocate. The core keeps that number with each block, as its `site`.
 *
 * The stacks form a tree: each is a line of Python, and the stack that called it. */
#ifndef CUPOOL_RECORD_STACKS_H
#define CUPOOL_RECORD_STACKS_H
#include "lines.h"

enum {
    CP_NAMELESS_SITE = 1,          /* no stack, like 0, but the request is known to have come through CuPy */
    CP_MAX_WHOLE_STACKS = 1 << 18, /* once there are this many, a new stack keeps only its call site */
    CP_MAX_STACKS = CP_MAX_WHOLE_STACKS + CP_MAX_LINES,
    /* A stack past either of these loses its outermost frames. */
    CP_MAX_DEPTH = 1024,
    CP_MAX_STACK_TEXT = 90 << 10 /* its names, escaped */
};

typedef struct {
    uint32_t caller;    /* a stack, or 0 */
    uint32_t line;      /* the innermost */
    uint32_t call_site; /* the innermost line of the highest rank */
} cp_stack;

/* Safe without the GIL. All zeros for a number that names no stack. */
cp_stack cp_stack_at(uint32_t number);
/* With the GIL. Never raises, and runs no Python code of its own. */
uint32_t cp_current_stack(void);

#endif
