/* The peaks of a recording, and what each stack held at the peak, kept up to date in constant time for each row. */
#ifndef CUPOOL_RECORD_USAGE_H
#define CUPOOL_RECORD_USAGE_H
#include "api.h"
#include "row.h"

void cp_usage_add(cp_usage *usage, const cp_row *rows, size_t count);
/* Appends it in one write, as the lines that cupool/cli/_run/_ledger.py reads. */
void cp_usage_write(const cp_usage *usage, int descriptor);

#endif
