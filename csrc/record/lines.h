/* Numbers the lines of Python that appear in stacks. */
#ifndef CUPOOL_RECORD_LINES_H
#define CUPOOL_RECORD_LINES_H
#include "api.h"

enum {
    CP_NO_LINE,      /* also a frame that stacks leave out */
    CP_OUTER_FRAMES, /* stands for the callers that a stack had no room for */
    CP_OTHER_LINES,  /* stands for every line after the table has filled, as with code generated without end */
    CP_MAX_LINES = 1 << 16,
    CP_MAX_NAME = 2048
};

/* Written once, with the GIL, before its number is given out. Any thread may then read it. */
typedef struct {
    const char *name; /* "file:line (function)", with no control characters */
    const char *cell; /* the name as a CSV cell that a spreadsheet takes as text */
    size_t cell_length;
    size_t escaped_length; /* of the name, after cp_escape */
    const char *file;
    int number_in_file;
    cp_frame_rank rank;
} cp_line;

const cp_line *cp_line_at(uint32_t number);

/* The functions below need the GIL, and run no Python code of their own. */

/* The line that a frame object is running. CP_NO_LINE may come with a Python exception set. */
uint32_t cp_line_of(void *frame);
/* Every code object that cp_line_of has seen is kept alive, so that its addresses mean nothing else. This lets them all
 * go if there are too many, and returns whether it did. */
bool cp_lines_release_codes(void);

#endif
