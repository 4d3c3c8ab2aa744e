#include <stdlib.h>
#include <string.h>

#include "reader.h"

static const uint64_t ONES = 0x0101010101010101u;

static uint64_t word_at(const char *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* On a little-endian machine, the lowest set bit lies in the first byte of `word` that equals `byte`. */
static uint64_t matches(uint64_t word, char byte) {
    word ^= ONES * (uint8_t)byte;
    return (word - ONES) & ~word & ONES << 7;
}

/* The next `mark` or line end. The text ends with a line end, so there is one. */
static const char *next(const char *at, const char *end, char mark) {
    for (; end - at >= 8; at += 8) {
        uint64_t word = word_at(at), found = matches(word, mark) | matches(word, '\n');
        if (found) return at + __builtin_ctzll(found) / 8;
    }
    while (*at != mark && *at != '\n') at++;
    return at;
}

int64_t split_rows(const char *text, size_t size, char separator, size_t width, size_t room, cell *cells,
                   int32_t *lines) {
    const char *at = text, *end = text + size;
    size_t rows = 0;
    if (!size || end[-1] != '\n') return -1;
    for (int32_t line = 0; at < end; line++) {
        if (*at == '\n') {
            at++;
            continue;
        }
        if (rows == room) return -1;
        for (size_t column = 0; column < width; column++) {
            while (*at == ' ') at++;
            bool quoted = *at == '"';
            const char *start = at + quoted;
            at = next(start, end, quoted ? '"' : separator);
            cells[column * room + rows] = (cell){(int32_t)(start - text), (int32_t)(at - text)};
            if (quoted && *at != '"') return -1;
            at += quoted;
            if (*at != (column + 1 < width ? separator : '\n')) return -1;
            at++;
        }
        lines[rows++] = line;
    }
    return (int64_t)rows;
}

static uint64_t hash_text(const char *at, const char *end) {
    uint64_t hash = 0;
    for (; end - at >= 8; at += 8) hash = (hash ^ hash >> 29 ^ word_at(at)) * 0x9e3779b97f4a7c15u;
    for (; at < end; at++) hash = hash << 8 ^ hash >> 56 ^ (uint8_t)*at;
    return (hash ^ hash >> 32) * 0xd6e8feb86659fd93u >> 32;
}

int64_t label_cells(const char *text, const cell *cells, size_t count, int32_t *labels, int32_t *firsts) {
    size_t size = 2;
    while (size < 2 * count) size *= 2;
    int32_t *index = calloc(size, sizeof *index), known = 0; /* linear probing; 1 + a label, or 0 */
    if (!index) return -1;
    for (size_t row = 0; row < count; row++) {
        const char *start = text + cells[row].start;
        int32_t length = cells[row].end - cells[row].start;
        size_t at = hash_text(start, start + length) & (size - 1);
        for (; index[at]; at = (at + 1) & (size - 1)) {
            cell other = cells[firsts[index[at] - 1]];
            if (other.end - other.start == length && !memcmp(text + other.start, start, (size_t)length)) break;
        }
        if (!index[at]) {
            firsts[known] = (int32_t)row;
            index[at] = ++known;
        }
        labels[row] = index[at] - 1;
    }
    free(index);
    return known;
}
