/* The text of a planned CSV file, which would take Python longer to write than the first plan takes to find. */
#include <stdbool.h>
#include <stdint.h>

#include "plan.h"

static char *put_number(char *out, int64_t number) {
    char digits[PLAN_NUMBER_WIDTH];
    int count = 0;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do digits[count++] = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0) *out++ = '-';
    while (count) *out++ = digits[--count];
    return out;
}

static char *put_cell(char *out, plan_column *column) {
    if (column->numbers) return put_number(out, *column->numbers++);
    for (bool quoted = false; quoted || *column->text != '\n'; *out++ = *column->text++) quoted ^= *column->text == '"';
    column->text++;
    return out;
}

int64_t plan_write_rows(plan_column *columns, int32_t width, int32_t rows, char *out) {
    char *end = out;
    while (rows--) {
        for (int32_t at = 0; at < width; at++) {
            end = put_cell(end, &columns[at]);
            *end++ = at + 1 < width ? ',' : '\n';
        }
    }
    return end - out;
}
