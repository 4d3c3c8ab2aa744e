#include <Python.h>

#include "lines.h"

#include "escape.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RULES = 64, MAX_CODES = 1 << 16 };

#define PLACEHOLDER(text, rank) {text, text, sizeof text - 1, sizeof text - 1, "", 0, rank}

static const cp_line placeholders[] = {
    [CP_NO_LINE] = PLACEHOLDER("", CP_FRAME_OMITTED),
    [CP_OUTER_FRAMES] = PLACEHOLDER("(outer frames)", CP_FRAME_OMITTED),
    [CP_OTHER_LINES] = PLACEHOLDER("(other sites)", CP_FRAME_USER),
};
static cp_line lines[CP_MAX_LINES];
static atomic_uint line_count = CP_OTHER_LINES + 1;

static struct {
    char *part;
    cp_frame_rank rank;
} rules[MAX_RULES];
static size_t rule_count;

/* codes: the address of a code object -> (its rank, {instruction: line}, the object).
 * numbers: name -> line. */
static PyObject *codes, *numbers, *f_lasti;

int cp_sites_add_rule(const char *part, cp_frame_rank rank) {
    char *copy = rule_count < MAX_RULES ? strdup(part) : NULL;
    if (!copy) return ENOMEM;
    rules[rule_count].part = copy;
    rules[rule_count].rank = rank;
    rule_count++;
    return 0;
}

const cp_line *cp_line_at(uint32_t number) {
    if (number <= CP_OTHER_LINES) return &placeholders[number];
    return number < line_count ? &lines[number] : &placeholders[CP_NO_LINE];
}

static PyObject *utf8_attribute(PyObject *code, const char *name) {
    PyObject *text = PyObject_GetAttrString(code, name);
    PyObject *bytes = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
    Py_XDECREF(text);
    return bytes;
}

static PyObject *add_code(PyObject *address, PyObject *code) {
    PyObject *file = utf8_attribute(code, "co_filename");
    if (!file) return NULL;
    size_t rule = 0;
    while (rule < rule_count && !strstr(PyBytes_AsString(file), rules[rule].part)) rule++;
    Py_DECREF(file);
    PyObject *entry = Py_BuildValue("(i{}O)", rule < rule_count ? rules[rule].rank : CP_FRAME_USER, code);
    if (entry && PyDict_SetItem(codes, address, entry)) Py_CLEAR(entry);
    return entry;
}

static PyObject *code_entry(PyObject *frame) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *address = PyLong_FromVoidPtr(code);
    PyObject *entry = address ? Py_XNewRef(PyDict_GetItemWithError(codes, address)) : NULL;
    if (address && !entry) entry = add_code(address, code);
    Py_XDECREF(address);
    Py_DECREF(code);
    return entry;
}

/* Returns the end of the cell, which takes up to 2 * strlen(name) + 3 bytes. */
static char *put_cell(char *at, const char *name) {
    bool quoted = strpbrk(name, ",;\"");
    if (quoted) *at++ = '"';
    if (strspn(name + strspn(name, "'"), "=+-@")) *at++ = '\''; /* as guard_formula does in Python */
    for (; *name; name++) {
        if (*name == '"') *at++ = '"';
        *at++ = *name;
    }
    if (quoted) *at++ = '"';
    return at;
}

/* Returns CP_NO_LINE if there is no room. */
static uint32_t add_line(const char *text, const char *file, int number_in_file, cp_frame_rank rank) {
    size_t length = strlen(text), file_size = strlen(file) + 1;
    uint32_t number = line_count;
    char *memory = number < CP_MAX_LINES ? malloc(file_size + 3 * length + 4) : NULL;
    if (!memory) return CP_NO_LINE;
    char *name = memory + file_size, *cell = name + length + 1;
    for (size_t i = 0; i < length; i++) name[i] = (unsigned char)text[i] < ' ' ? '?' : text[i];
    name[length] = '\0';
    lines[number] = (cp_line){
        .name = name,
        .cell = cell,
        .cell_length = (size_t)(put_cell(cell, name) - cell),
        .escaped_length = cp_escaped_length(name),
        .file = memcpy(memory, file, file_size),
        .number_in_file = number_in_file,
        .rank = rank,
    };
    line_count = number + 1;
    return number;
}

static void remember(PyObject *dictionary, PyObject *key, uint32_t line) {
    PyObject *value = PyLong_FromUnsignedLong(line);
    if (value) PyDict_SetItem(dictionary, key, value);
    Py_XDECREF(value);
}

static uint32_t line_named(const char *file, int number_in_file, const char *function, cp_frame_rank rank) {
    char text[CP_MAX_NAME];
    snprintf(text, sizeof text, "%.1500s:%d (%.300s)", file, number_in_file, function);
    PyObject *name = PyBytes_FromString(text);
    if (!name) return CP_NO_LINE;
    PyObject *known = PyDict_GetItemWithError(numbers, name);
    uint32_t line = known ? (uint32_t)PyLong_AsUnsignedLong(known) : add_line(text, file, number_in_file, rank);
    if (line && !known) remember(numbers, name, line);
    Py_DECREF(name);
    return !line && rank == CP_FRAME_USER ? CP_OTHER_LINES : line;
}

static uint32_t find_line(PyObject *frame, PyObject *code, cp_frame_rank rank) {
    PyObject *file = utf8_attribute(code, "co_filename");
    PyObject *function = file ? utf8_attribute(code, "co_name") : NULL;
    int number_in_file = PyFrame_GetLineNumber((PyFrameObject *)frame);
    uint32_t line = CP_NO_LINE;
    if (function) line = line_named(PyBytes_AsString(file), number_in_file, PyBytes_AsString(function), rank);
    Py_XDECREF(function);
    Py_XDECREF(file);
    return line;
}

/* Finding a line number walks the function's line table, so the answer is kept for each instruction. */
static uint32_t line_of_instruction(PyObject *frame, PyObject *entry, cp_frame_rank rank) {
    PyObject *instruction = PyObject_GetAttr(frame, f_lasti);
    if (!instruction) return CP_NO_LINE;
    PyObject *by_instruction = PyTuple_GetItem(entry, 1);
    PyObject *known = PyDict_GetItemWithError(by_instruction, instruction);
    uint32_t line = known ? (uint32_t)PyLong_AsUnsignedLong(known) : find_line(frame, PyTuple_GetItem(entry, 2), rank);
    if (!known && !PyErr_Occurred()) remember(by_instruction, instruction, line);
    Py_DECREF(instruction);
    return line;
}

static bool prepare(void) {
    if (!f_lasti) f_lasti = PyUnicode_InternFromString("f_lasti");
    if (!codes) codes = PyDict_New();
    if (!numbers) numbers = PyDict_New();
    return f_lasti && codes && numbers;
}

uint32_t cp_line_of(void *frame) {
    PyObject *entry = prepare() ? code_entry(frame) : NULL;
    if (!entry) return CP_NO_LINE;
    cp_frame_rank rank = (cp_frame_rank)PyLong_AsLong(PyTuple_GetItem(entry, 0));
    uint32_t line = rank == CP_FRAME_OMITTED ? CP_NO_LINE : line_of_instruction(frame, entry, rank);
    Py_DECREF(entry);
    return line;
}

bool cp_lines_release_codes(void) {
    if (!codes || PyDict_Size(codes) < MAX_CODES) return false;
    PyDict_Clear(codes);
    return true;
}
