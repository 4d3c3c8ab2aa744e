#include <string.h>

#include "reader.h"

/* The opcodes of None, booleans, numbers, strings, bytes, lists, tuples and dicts in protocols 2 to 5, by the size
 * of their argument. None of them imports a name or calls anything. */
static const char BARE[] = "(.N)]}aestu\x85\x86\x87\x88\x89\x94";
static const char ONE[] = "\x80Khq\x8a\x8c"
                          "CU";
static const char FOUR[] = "JjrXBT";
static const char EIGHT[] = "G\x95";
/* Those whose argument is the length of what follows. */
static const char COUNTED[] = "\x8a\x8c"
                              "CUXBT";

size_t pickle_check(const uint8_t *data, size_t size, size_t *whole, bool *ended) {
    *ended = false;
    int8_t widths[256];
    bool counted[256];
    for (int op = 0; op < 256; op++) {
        widths[op] = !op                 ? -1
                     : strchr(BARE, op)  ? 0
                     : strchr(ONE, op)   ? 1
                     : op == 'M'         ? 2
                     : strchr(FOUR, op)  ? 4
                     : strchr(EIGHT, op) ? 8
                                         : -1;
        counted[op] = op && strchr(COUNTED, op);
    }
    for (size_t at = *whole = 0; at < size; *whole = at) {
        uint8_t op = data[at];
        if (widths[op] < 0) return at;
        size_t width = (size_t)widths[op];
        if (width >= size - at) break;
        uint64_t argument = 0;
        for (size_t i = width; i > 0; i--) argument = argument << 8 | data[at + i];
        if (op == 'r' && argument > at) /* the memo is an array, grown to fit this index */
            return at;
        at += 1 + width;
        if (counted[op] && argument > size - at) break;
        at += counted[op] ? argument : 0;
        if (op == '.') {
            *ended = true;
            break;
        }
    }
    return size;
}
