#include "writer.h"

#include "stack_writer.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WRITE_BYTES = 1 << 17, MAX_ROW = 256 + 2 * CP_MAX_NAME + CP_MAX_FRAMES_CELL, Z_FINISH = 4 };

/* zlib is loaded at run time, so that building needs no headers. Python's own zlib module would need the GIL, which
 * a thread that waits for the writer may hold. */
struct cp_writer {
    int descriptor;
    void *packed;
    int (*gzwrite)(void *, const void *, unsigned);
    int (*gzflush)(void *, int);
    int (*gzclose)(void *);
    cp_stack_writer stacks;
    char text[WRITE_BYTES + MAX_ROW];
    char frames[CP_MAX_FRAMES_CELL];
};

static int open_gzip(cp_writer *writer) {
    void *zlib = dlopen("libz.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!zlib) return ELIBACC;
    void *(*gzdopen)(int, const char *);
    *(void **)&gzdopen = dlsym(zlib, "gzdopen");
    *(void **)&writer->gzwrite = dlsym(zlib, "gzwrite");
    *(void **)&writer->gzflush = dlsym(zlib, "gzflush");
    *(void **)&writer->gzclose = dlsym(zlib, "gzclose");
    if (!gzdopen || !writer->gzwrite || !writer->gzflush || !writer->gzclose) return ELIBACC;
    int copy = fcntl(writer->descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return errno;
    writer->packed = gzdopen(copy, "wb1");
    if (writer->packed) return 0;
    close(copy);
    return ENOMEM;
}

int cp_writer_open(int descriptor, bool gzip, cp_writer **writer) {
    *writer = calloc(1, sizeof **writer);
    if (!*writer) return ENOMEM;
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
        if (written < 0) continue;
        text += written;
        length -= (size_t)written;
    }
    return 0;
}

/* printf would take several times as long as all the rest of recording. Each of these returns the new end, and those
 * that write a whole number or time add the comma after it. */

static char *put(char *at, const char *text, size_t length) { return (char *)memcpy(at, text, length) + length; }

#define PUT(at, literal) put(at, literal, sizeof literal - 1)

static char *put_hex(char *at, uint64_t value) {
    int length = (67 - __builtin_clzll(value | 1)) / 4;
    for (int i = length - 1; i >= 0; i--, value /= 16) at[i] = "0123456789abcdef"[value % 16];
    at[length] = ',';
    return at + length + 1;
}

static char *put_decimal(char *at, uint64_t value) {
    int length = 1;
    for (uint64_t limit = 10; length < 20 && value >= limit; limit *= 10) length++;
    for (int i = length - 1; i >= 0; i--, value /= 10) at[i] = (char)('0' + value % 10);
    at[length] = ',';
    return at + length + 1;
}

static char *put_two_digits(char *at, uint64_t value) {
    at[0] = (char)('0' + value / 10);
    at[1] = (char)('0' + value % 10);
    return at + 2;
}

static char *put_time(char *at, uint64_t nanoseconds) {
    uint64_t seconds = nanoseconds / 1000000000, microseconds = nanoseconds / 1000 % 1000000;
    at = PUT(put_two_digits(at, seconds / 3600 % 24), ":");
    at = PUT(put_two_digits(at, seconds / 60 % 60), ":");
    at = PUT(put_two_digits(at, seconds % 60), ".");
    at = put_two_digits(at, microseconds / 10000);
    at = put_two_digits(at, microseconds / 100 % 100);
    return PUT(put_two_digits(at, microseconds % 100), ",");
}

/* The Stack and Frames cells. */
static char *put_stack(cp_writer *writer, char *at, uint32_t stack) {
    if (!stack) return PUT(at, ",,");
    const uint32_t *number = &writer->stacks.numbers[stack];
    if (*number) return PUT(put_decimal(at, *number), ",");
    char *end = cp_put_new_stack(&writer->stacks, writer->frames, stack);
    at = put_decimal(at, *number);
    at = put(at, writer->frames, (size_t)(end - writer->frames));
    return PUT(at, ",");
}

static char *put_row(cp_writer *writer, char *at, const cp_row *row) {
    at = put_decimal(at, row->thread);
    at = put_time(at, row->nanoseconds);
    at = row->action == CP_ALLOCATED ? PUT(at, "allocate,0x")
         : row->action == CP_FREED   ? PUT(at, "free,0x")
                                     : PUT(at, "allocate failure,0x");
    at = put_hex(at, row->address);
    at = put_decimal(at, row->size);
    at = put_hex(PUT(at, "0x"), row->stream);
    at = put_decimal(at, row->device);
    at = put_decimal(at, row->held);
    uint32_t stack = row->action == CP_FREED ? 0 : row->stack;
    if (stack) {
        const cp_line *site = cp_line_at(cp_stack_at(stack).call_site);
        at = put(at, site->cell, site->cell_length);
    }
    at = put_decimal(PUT(at, ","), row->host);
    at = put_stack(writer, at, stack);
    return row->earlier ? PUT(at, "earlier\n") : PUT(at, "\n");
}

static int failure(void) { return errno ? errno : EIO; }

static int write_text(cp_writer *writer, unsigned length) {
    if (!writer->packed) return cp_write_all(writer->descriptor, writer->text, length);
    errno = 0;
    return writer->gzwrite(writer->packed, writer->text, length) == (int)length ? 0 : failure();
}

int cp_writer_write(cp_writer *writer, const cp_row *rows, size_t count) {
    for (size_t i = 0; i < count;) {
        char *end = writer->text;
        while (i < count && end - writer->text < WRITE_BYTES) end = put_row(writer, end, &rows[i++]);
        int error = write_text(writer, (unsigned)(end - writer->text));
        if (error) return error;
    }
    errno = 0;
    return count && writer->packed && writer->gzflush(writer->packed, Z_FINISH) ? failure() : 0;
}
