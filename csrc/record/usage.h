/* The peaks of a recording, and what each site held at the peak, kept as the rows go by in constant time and space. */
#ifndef CUPOOL_RECORD_USAGE_H
#define CUPOOL_RECORD_USAGE_H
#include "row.h"

typedef struct cp_usage cp_usage;

/* Released with free(). */
cp_usage *cp_usage_new(void);
void cp_usage_add(cp_usage *usage, const cp_row *rows, size_t count);
/* Appends it in one write, as the lines that cupool/_run/_ledger.py reads. */
void cp_usage_write(const cp_usage *usage, int descriptor);

#endif
