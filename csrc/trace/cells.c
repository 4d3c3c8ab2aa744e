#include <string.h>

#include "reader.h"

/* Reads 1 to 18 digits, which cannot overflow. Returns where they end, or NULL. */
static const char *digits(const char *at, const char *end, int64_t *value) {
    const char *start = at;
    int64_t sum = 0;
    for (; at < end && at - start < 18 && *at >= '0' && *at <= '9'; at++) sum = sum * 10 + (*at - '0');
    *value = sum;
    return at == start ? NULL : at;
}

void parse_decimal(const char *text, const cell *cells, size_t count, int64_t *values, bool *odd) {
    for (size_t i = 0; i < count; i++) {
        const char *end = text + cells[i].end;
        odd[i] = digits(text + cells[i].start, end, &values[i]) != end;
    }
}

void parse_hex(const char *text, const cell *cells, size_t count, uint64_t *values, bool *odd) {
    uint8_t nibbles[256];
    memset(nibbles, 16, sizeof nibbles);
    for (uint8_t value = 0; value < 16; value++)
        nibbles[(uint8_t)"0123456789abcdef"[value]] = nibbles[(uint8_t)"0123456789ABCDEF"[value]] = value;
    for (size_t i = 0; i < count; i++) {
        const char *at = text + cells[i].start, *end = text + cells[i].end;
        if (end - at > 2 && at[0] == '0' && (at[1] | 0x20) == 'x') at += 2;
        bool bad = at == end || end - at > 16;
        uint64_t sum = 0;
        for (; at < end; at++) {
            bad |= nibbles[(uint8_t)*at] > 15;
            sum = sum << 4 | nibbles[(uint8_t)*at];
        }
        values[i] = sum;
        odd[i] = bad;
    }
}

static bool read_time(const char *at, const char *end, double *value) {
    int64_t whole, part;
    at = digits(at, end, &whole);
    if (!at) return false;
    *value = (double)whole;
    if (at < end && *at >= '0' && *at <= '9') /* nanoseconds since 1970 have 19 digits */
        *value = *value * 10 + (*at++ - '0');
    bool is_clock = at < end && *at == ':';
    for (int field = 0; is_clock && field < 2; field++) {
        if (at == end || *at != ':') return false;
        at = digits(at + 1, end, &part);
        if (!at) return false;
        *value = *value * 60 + (double)part;
    }
    if (at == end) return true;
    /* Early RMM put a colon before the fraction, and a spreadsheet may put a comma. */
    if ((*at != '.' && *at != ':' && *at != ',') || digits(at + 1, end, &part) != end) return false;
    double scale = 1;
    for (at++; at < end; at++) scale *= 10;
    *value += (double)part / scale;
    return true;
}

void parse_time(const char *text, const cell *cells, size_t count, double *values, bool *odd) {
    for (size_t i = 0; i < count; i++) odd[i] = !read_time(text + cells[i].start, text + cells[i].end, &values[i]);
}
