/* Rows as CSV, plain or gzipped. cupool/trace/_format.py has the header that goes with them. */
#ifndef CUPOOL_RECORD_WRITER_H
#define CUPOOL_RECORD_WRITER_H
#include "row.h"

typedef struct cp_writer cp_writer;

/* These return 0 or an errno value. */
int cp_writer_open(int descriptor, bool gzip, cp_writer **writer);
/* On return the rows are in the file, which is whole: each call ends a gzip member. */
int cp_writer_write(cp_writer *writer, const cp_row *rows, size_t count);
void cp_writer_close(cp_writer *writer);

int cp_write_all(int descriptor, const char *text, size_t length);

#endif
