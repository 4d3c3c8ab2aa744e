#include "writer.h"

#include "sites.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEXT_BYTES = 1 << 17, MAX_ROW = 256 + CP_MAX_SITE_CELL, Z_FINISH = 4 };

/* zlib is loaded at run time, so that building needs no headers. Python's own zlib module would need the GIL, which
 * a thread that waits for the writer may hold. */
struct cp_writer {
    int descriptor;
    void *packed;
    int (*gzwrite)(void *, const void *, unsigned);
    int (*gzflush)(void *, int);
    int (*gzclose)(void *);
    char text[TEXT_BYTES];
};

static int open_gzip(cp_writer *writer) {
    void *zlib = dlopen("libz.so.1", RTLD_NOW | RTLD_LOCAL), *(*gzdopen)(int, const char *);
    if (!zlib || !(*(void **)&gzdopen = dlsym(zlib, "gzdopen")) ||
        !(*(void **)&writer->gzwrite = dlsym(zlib, "gzwrite")) ||
        !(*(void **)&writer->gzflush = dlsym(zlib, "gzflush")) ||
        !(*(void **)&writer->gzclose = dlsym(zlib, "gzclose")))
        return ELIBACC;
    int copy = fcntl(writer->descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return errno;
    if ((writer->packed = gzdopen(copy, "wb1"))) return 0;
    close(copy);
    return ENOMEM;
}

int cp_writer_open(int descriptor, bool gzip, cp_writer **writer) {
    if (!(*writer = calloc(1, sizeof **writer))) return ENOMEM;
    (*writer)->descriptor = descriptor;
    return gzip ? open_gzip(*writer) : 0;
}

void cp_writer_close(cp_writer *writer) {
    if (writer && writer->packed) writer->gzclose(writer->packed);
    free(writer);
}

int cp_write_all(int descriptor, const char *text, size_t length) {
    while (length) {
        ssize_t written = write(descriptor, text, length);
        if (written < 0 && errno != EINTR) return errno;
        if (written > 0) text += written, length -= (size_t)written;
    }
    return 0;
}

/* printf would take several times as long as all the rest of recording. Each of these returns the new end. */

static char *put(char *at, const char *text, size_t length) { return (char *)memcpy(at, text, length) + length; }

#define PUT(at, literal) put(at, literal, sizeof literal - 1)

static inline char *put_number(char *at, uint64_t value, unsigned base, int width, char after) {
    char digits[20], *end = digits + sizeof digits, *start = end;
    do *--start = "0123456789abcdef"[value % base];
    while ((value /= base) || end - start < width);
    while (start < end) *at++ = *start++;
    *at = after;
    return at + 1;
}

static char *put_row(char *at, const cp_row *row) {
    uint64_t seconds = row->nanoseconds / 1000000000;
    at = put_number(at, row->thread, 10, 1, ',');
    at = put_number(at, seconds / 3600 % 24, 10, 2, ':');
    at = put_number(at, seconds / 60 % 60, 10, 2, ':');
    at = put_number(at, seconds % 60, 10, 2, '.');
    at = put_number(at, row->nanoseconds / 1000 % 1000000, 10, 6, ',');
    at = row->action == CP_ALLOCATED ? PUT(at, "allocate,0x")
         : row->action == CP_FREED   ? PUT(at, "free,0x")
                                     : PUT(at, "allocate failure,0x");
    at = put_number(at, row->address, 16, 1, ',');
    at = put_number(at, row->size, 10, 1, ',');
    at = put_number(PUT(at, "0x"), row->stream, 16, 1, ',');
    at = put_number(at, row->device, 10, 1, ',');
    at = put_number(at, row->held, 10, 1, ',');
    if (row->action != CP_FREED) {
        size_t length;
        const char *cell = cp_site_cell(row->site, &length);
        at = put(at, cell, length);
    }
    return row->earlier ? PUT(at, ",earlier\n") : PUT(at, ",\n");
}

static int failure(void) { return errno ? errno : EIO; }

int cp_writer_write(cp_writer *writer, const cp_row *rows, size_t count) {
    errno = 0;
    for (size_t i = 0; i < count;) {
        char *end = writer->text;
        while (i < count && end - writer->text < TEXT_BYTES - MAX_ROW) end = put_row(end, &rows[i++]);
        unsigned length = (unsigned)(end - writer->text);
        int error = !writer->packed ? cp_write_all(writer->descriptor, writer->text, length)
                    : writer->gzwrite(writer->packed, writer->text, length) == (int)length ? 0
                                                                                           : failure();
        if (error) return error;
    }
    return count && writer->packed && writer->gzflush(writer->packed, Z_FINISH) ? failure() : 0;
}
