/* Numbers the lines of Python that allocate. */
#ifndef CUPOOL_RECORD_SITES_H
#define CUPOOL_RECORD_SITES_H
#include "api.h"

enum {
    CP_NAMELESS_SITE = 1,   /* like 0, but known to have come through CuPy */
    CP_MAX_SITES = 1 << 16, /* code that is generated without end shares the last one */
    CP_MAX_SITE_CELL = 4096
};

/* With the GIL. Never raises, and runs no Python code of its own. */
uint32_t cp_current_site(void);
/* The name as a CSV cell that a spreadsheet will take as text. Safe without the GIL. */
const char *cp_site_cell(uint32_t site, size_t *length);

#endif
