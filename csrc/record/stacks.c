#include <Python.h>

#include "stacks.h"

#include "fingerprint.h"

#include <stdatomic.h>
#include <string.h>

enum {
    OUTER_FRAMES = CP_NAMELESS_SITE + 1, /* the stack at the root of those that are cut short */
    INDEX_SIZE = 2 * CP_MAX_WHOLE_STACKS,
    CACHE_SIZE = 1 << 18,
    FINGERPRINT_DEPTH = CP_MAX_DEPTH + 1 /* the extra frame tells a whole stack from one that is cut short */
};

/* An entry is written once, with the GIL, before its number is given out. */
static cp_stack stacks[CP_MAX_WHOLE_STACKS];
static atomic_uint stack_count = OUTER_FRAMES + 1;

/* Both tables probe linearly, and are used only with the GIL. */
static uint32_t by_caller_and_line[INDEX_SIZE];

typedef struct {
    uint64_t fingerprint;
    uint32_t stack;
    uint32_t requests;
} cache_entry;

static cache_entry cache[CACHE_SIZE];
static size_t cached;

/* For each stack, the most requests that any one of its fingerprints has made. */
static uint32_t passes[CP_MAX_STACKS];

cp_stack cp_stack_at(uint32_t number) {
    if (number == OUTER_FRAMES) return (cp_stack){.line = CP_OUTER_FRAMES};
    if (number < stack_count) return stacks[number];
    if (number < CP_MAX_WHOLE_STACKS || number >= CP_MAX_STACKS) return (cp_stack){0};
    uint32_t line = number - CP_MAX_WHOLE_STACKS;
    return (cp_stack){.caller = OUTER_FRAMES, .line = line, .call_site = line};
}

const char *cp_site_name(uint32_t stack) { return cp_line_at(cp_stack_at(stack).call_site)->name; }

uint32_t cp_site_passes(uint32_t stack) { return stack < CP_MAX_STACKS ? passes[stack] : 0; }

cp_frame cp_innermost_frame(uint32_t number) {
    cp_stack stack = cp_stack_at(number);
    const cp_line *line = cp_line_at(stack.line);
    return (cp_frame){.name = line->name, .rank = line->rank, .caller = stack.caller};
}

/* Returns 0 if the stack is new and there is no room for it. */
static uint32_t find_or_add(cp_stack stack) {
    size_t at = (((uint64_t)stack.caller << 32 | stack.line) * 0x9e3779b97f4a7c15u >> 40) % INDEX_SIZE;
    for (; by_caller_and_line[at]; at = (at + 1) % INDEX_SIZE) {
        const cp_stack *known = &stacks[by_caller_and_line[at]];
        if (known->caller == stack.caller && known->line == stack.line) return by_caller_and_line[at];
    }
    uint32_t number = stack_count;
    if (number == CP_MAX_WHOLE_STACKS) return 0;
    stacks[number] = stack;
    stack_count = number + 1;
    by_caller_and_line[at] = number;
    return number;
}

/* `lines` has the innermost first. */
static uint32_t number_stack(const uint32_t *lines, size_t count, bool whole) {
    uint32_t stack = whole ? 0 : OUTER_FRAMES, call_site = CP_NO_LINE;
    bool fits = true;
    for (size_t i = count; i-- > 0;) {
        if (cp_line_at(lines[i])->rank >= cp_line_at(call_site)->rank) call_site = lines[i];
        if (fits) stack = find_or_add((cp_stack){.caller = stack, .line = lines[i], .call_site = call_site});
        fits = stack != 0;
    }
    if (!call_site) return CP_NAMELESS_SITE;
    return fits ? stack : CP_MAX_WHOLE_STACKS + call_site;
}

/* Returns 0 with a Python exception set if it fails. */
static uint32_t walk(PyObject *frame) {
    static PyObject *f_back;
    if (!f_back) f_back = PyUnicode_InternFromString("f_back");
    if (!f_back) return 0;
    uint32_t lines[CP_MAX_DEPTH];
    size_t count = 0, text = 0;
    Py_INCREF(frame);
    for (int depth = 0; frame != Py_None && depth < CP_MAX_DEPTH; depth++) {
        uint32_t line = cp_line_of(frame);
        text += cp_line_at(line)->escaped_length;
        if (text > CP_MAX_STACK_TEXT) break;
        if (line) lines[count++] = line;
        PyObject *caller = PyErr_Occurred() ? NULL : PyObject_GetAttr(frame, f_back);
        Py_DECREF(frame);
        if (!caller) return 0;
        frame = caller;
    }
    bool whole = frame == Py_None;
    Py_DECREF(frame);
    return number_stack(lines, count, whole);
}

/* The entry with this fingerprint, or the empty one where it would go. */
static cache_entry *find_cached(uint64_t fingerprint) {
    size_t at = fingerprint % CACHE_SIZE;
    while (cache[at].fingerprint && cache[at].fingerprint != fingerprint) at = (at + 1) % CACHE_SIZE;
    return &cache[at];
}

static cache_entry *walk_and_cache(PyObject *frame, uint64_t fingerprint) {
    if (cp_lines_release_codes() || cached > CACHE_SIZE * 3 / 4) {
        memset(cache, 0, sizeof cache);
        cached = 0;
    }
    /* The walk can start a garbage collection, whose finalizers may allocate, so the entry is found after it. */
    uint32_t stack = walk(frame);
    if (!stack) return NULL;
    cache_entry *entry = find_cached(fingerprint);
    *entry = (cache_entry){.fingerprint = fingerprint, .stack = stack};
    cached++;
    return entry;
}

uint32_t cp_current_stack(void) {
    if (PyErr_Occurred()) return CP_NAMELESS_SITE;
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    uint64_t fingerprint = frame ? cp_fingerprint(frame, FINGERPRINT_DEPTH) : 0;
    cache_entry *entry = fingerprint ? find_cached(fingerprint) : NULL;
    if (entry && !entry->stack) entry = walk_and_cache(frame, fingerprint);
    if (!entry) {
        PyErr_Clear();
        return CP_NAMELESS_SITE;
    }
    entry->requests++;
    if (entry->requests > passes[entry->stack]) passes[entry->stack] = entry->requests;
    return entry->stack;
}
