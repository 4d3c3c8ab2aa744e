/* Percent-encoding, as in a URL, for the text in a trace's Frames column. */
#ifndef CUPOOL_RECORD_ESCAPE_H
#define CUPOOL_RECORD_ESCAPE_H
#include <stdbool.h>
#include <stddef.h>

static inline bool cp_needs_escape(unsigned char byte) {
    return byte < ' ' || byte > '~' || byte == '%' || byte == '"' || byte == '|' || byte == '#';
}

static inline size_t cp_escaped_length(const char *text) {
    size_t length = 0;
    for (; *text; text++) length += cp_needs_escape((unsigned char)*text) ? 3 : 1;
    return length;
}

/* Returns the end of what it wrote. */
static inline char *cp_escape(char *at, const char *text) {
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        if (cp_needs_escape(byte)) {
            *at++ = '%';
            *at++ = "0123456789ABCDEF"[byte / 16];
            *at++ = "0123456789ABCDEF"[byte % 16];
        } else {
            *at++ = *text;
        }
    }
    return at;
}

#endif
