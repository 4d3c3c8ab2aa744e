#include <Python.h>

#include "sites.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RULES = 16, MAX_DEPTH = 40, MAX_CODES = 1 << 16, MAX_NAME = (CP_MAX_SITE_CELL - 4) / 2 };

typedef struct {
    const char *name, *cell;
    size_t cell_length;
} site;

/* An entry is written once, with the GIL, before its number is given out. */
static site sites[CP_MAX_SITES];
static atomic_uint site_count = CP_NAMELESS_SITE + 1;
static const site unknown = {"", "", 0}, overflow = {"(other sites)", "(other sites)", 13};

static struct {
    char *part;
    cp_frame_rank rank;
} rules[MAX_RULES];
static size_t rule_count;

/* codes: the address of a code object -> (its rank, {instruction: site}, the object, which keeps the address its own).
 * numbers: name -> site. */
static PyObject *codes, *numbers, *f_back, *f_lasti;

int cp_sites_add_rule(const char *part, cp_frame_rank rank) {
    if (rule_count == MAX_RULES || !(rules[rule_count].part = strdup(part))) return ENOMEM;
    rules[rule_count++].rank = rank;
    return 0;
}

static const site *find(uint32_t number) {
    if (number == CP_MAX_SITES - 1) return &overflow;
    return number > CP_NAMELESS_SITE && number < site_count ? &sites[number] : &unknown;
}

const char *cp_site_name(uint32_t number) { return find(number)->name; }

const char *cp_site_cell(uint32_t number, size_t *length) {
    *length = find(number)->cell_length;
    return find(number)->cell;
}

static PyObject *utf8_attribute(PyObject *code, const char *name) {
    PyObject *text = PyObject_GetAttrString(code, name);
    PyObject *bytes = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
    Py_XDECREF(text);
    return bytes;
}

static PyObject *new_code_entry(PyObject *code) {
    PyObject *file = utf8_attribute(code, "co_filename");
    if (!file) return NULL;
    size_t rule = 0;
    while (rule < rule_count && !strstr(PyBytes_AsString(file), rules[rule].part)) rule++;
    Py_DECREF(file);
    return Py_BuildValue("(i{}O)", rule < rule_count ? rules[rule].rank : CP_FRAME_USER, code);
}

static PyObject *code_entry(PyObject *frame) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame), *key = PyLong_FromVoidPtr(code);
    PyObject *entry = key ? Py_XNewRef(PyDict_GetItemWithError(codes, key)) : NULL;
    if (key && !entry && (entry = new_code_entry(code))) {
        if (PyDict_Size(codes) >= MAX_CODES) PyDict_Clear(codes);
        if (PyDict_SetItem(codes, key, entry)) Py_CLEAR(entry);
    }
    Py_XDECREF(key);
    Py_DECREF(code);
    return entry;
}

static uint32_t add_site(const char *text) {
    size_t length = strlen(text);
    uint32_t number = site_count;
    char *name = number < CP_MAX_SITES - 1 ? malloc(3 * length + 4) : NULL;
    if (!name) return CP_MAX_SITES - 1;
    for (size_t i = 0; i <= length; i++) name[i] = i < length && (unsigned char)text[i] < ' ' ? '?' : text[i];
    char *cell = name + length + 1, *end = cell;
    bool quoted = strpbrk(name, ",;\"");
    if (quoted) *end++ = '"';
    if (strspn(name + strspn(name, "'"), "=+-@")) *end++ = '\''; /* as guard_formula does in Python */
    for (const char *at = name; *at; at++)
        if ((*end++ = *at) == '"') *end++ = '"';
    if (quoted) *end++ = '"';
    sites[number] = (site){name, cell, (size_t)(end - cell)};
    site_count = number + 1;
    return number;
}

/* Instructions on one line share a site. */
static PyObject *number_line(PyObject *frame, PyObject *code) {
    PyObject *file = utf8_attribute(code, "co_filename"), *function = file ? utf8_attribute(code, "co_name") : NULL;
    PyObject *name = NULL, *number = NULL;
    char text[MAX_NAME];
    if (function) {
        snprintf(text, sizeof text, "%.1500s:%d (%.300s)", PyBytes_AsString(file),
                 PyFrame_GetLineNumber((PyFrameObject *)frame), PyBytes_AsString(function));
        name = PyBytes_FromString(text);
    }
    if (name && !(number = Py_XNewRef(PyDict_GetItemWithError(numbers, name)))) {
        uint32_t added = add_site(text);
        number = PyLong_FromUnsignedLong(added);
        if (number && added != CP_MAX_SITES - 1 && PyDict_SetItem(numbers, name, number)) Py_CLEAR(number);
    }
    Py_XDECREF(name);
    Py_XDECREF(function);
    Py_XDECREF(file);
    return number;
}

/* Finding a line number walks the function's line table, so the answer is kept for each instruction. */
static uint32_t site_of(PyObject *frame, PyObject *entry) {
    PyObject *known = PyTuple_GetItem(entry, 1), *instruction = PyObject_GetAttr(frame, f_lasti);
    if (!instruction) return 0;
    PyObject *number = Py_XNewRef(PyDict_GetItemWithError(known, instruction));
    if (!number && (number = number_line(frame, PyTuple_GetItem(entry, 2)))) PyDict_SetItem(known, instruction, number);
    uint32_t found = number ? (uint32_t)PyLong_AsUnsignedLong(number) : 0;
    Py_XDECREF(number);
    Py_DECREF(instruction);
    return found;
}

static bool prepare(void) {
    return (f_back || (f_back = PyUnicode_InternFromString("f_back"))) &&
           (f_lasti || (f_lasti = PyUnicode_InternFromString("f_lasti"))) && (codes || (codes = PyDict_New())) &&
           (numbers || (numbers = PyDict_New()));
}

uint32_t cp_current_site(void) {
    if (PyErr_Occurred()) return CP_NAMELESS_SITE;
    PyObject *frame = prepare() ? Py_XNewRef((PyObject *)PyEval_GetFrame()) : NULL;
    PyObject *best_frame = NULL, *best_entry = NULL, *entry;
    long best = -1;
    for (int depth = 0; frame && frame != Py_None && depth < MAX_DEPTH && (entry = code_entry(frame)); depth++) {
        long rank = PyLong_AsLong(PyTuple_GetItem(entry, 0));
        if (rank > best) {
            Py_XDECREF(best_frame);
            Py_XDECREF(best_entry);
            best = rank, best_frame = Py_NewRef(frame), best_entry = Py_NewRef(entry);
        }
        Py_DECREF(entry);
        if (rank == CP_FRAME_USER) break;
        PyObject *inner = frame;
        frame = PyObject_GetAttr(inner, f_back);
        Py_DECREF(inner);
    }
    uint32_t number = best_frame && !PyErr_Occurred() ? site_of(best_frame, best_entry) : 0;
    PyErr_Clear();
    Py_XDECREF(best_entry);
    Py_XDECREF(best_frame);
    Py_XDECREF(frame);
    return number ? number : CP_NAMELESS_SITE;
}
