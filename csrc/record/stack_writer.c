#include "stack_writer.h"

#include "escape.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_CODE = 200, MAX_SOURCE_BYTES = 8 << 20 };

/* Code may claim any file name, and opening a pipe or a device could block or have effects. */
static FILE *open_source(const char *path) {
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode) || status.st_size > MAX_SOURCE_BYTES) return NULL;
    return fopen(path, "re");
}

/* The start of the line, without its indentation. Empty if it cannot be read. */
static void read_code(const cp_line *line, char code[MAX_CODE + 1]) {
    code[0] = '\0';
    FILE *file = open_source(line->file);
    if (!file) return;
    char *text = NULL;
    size_t room = 0;
    int number = 0;
    while (number < line->number_in_file && getline(&text, &room, file) >= 0) number++;
    if (number > 0 && number == line->number_in_file) {
        text[strcspn(text, "\r\n")] = '\0';
        snprintf(code, MAX_CODE + 1, "%s", text + strspn(text, " \t"));
    }
    free(text);
    fclose(file);
}

/* `budget` is the room that this row has left for code. */
static char *put_code(char *at, const cp_line *line, size_t *budget) {
    char code[MAX_CODE + 1];
    read_code(line, code);
    if (!code[0]) return at;
    *budget -= cp_escaped_length(code);
    *at++ = '#';
    return cp_escape(at, code);
}

char *cp_put_new_stack(cp_stack_writer *writer, char *at, uint32_t stack) {
    uint32_t call_site = cp_stack_at(stack).call_site, unwritten[CP_MAX_DEPTH + 1];
    size_t count = 0, code_budget = CP_MAX_ROW_CODE;
    for (; stack && !writer->numbers[stack]; stack = cp_stack_at(stack).caller) unwritten[count++] = stack;

    at += sprintf(at, "\"%u", writer->numbers[stack]);
    while (count > 0) {
        stack = unwritten[--count];
        writer->numbers[stack] = ++writer->count;
        uint32_t number = cp_stack_at(stack).line;
        const cp_line *line = cp_line_at(number);
        *at++ = '|';
        at = cp_escape(at, line->name);
        bool wants_code = line->rank == CP_FRAME_USER || number == call_site;
        if (wants_code && !writer->has_code[number] && code_budget >= 3 * MAX_CODE) {
            writer->has_code[number] = true;
            at = put_code(at, line, &code_budget);
        }
    }
    *at++ = '"';
    return at;
}
