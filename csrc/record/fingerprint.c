#include <Python.h>

#include "fingerprint.h"

/* The stable ABI reaches a caller only by making a frame object for it, which costs about 100 ns. So on the versions of
 * CPython whose layout is known, the interpreter's own frames are read instead, at about 2 ns each. These are offsets
 * in pointers: of `f_frame` in PyFrameObject, and of the instruction and `previous` in _PyInterpreterFrame. */
enum { INTERPRETER_FRAME = 3, INSTRUCTION = 7, PREVIOUS_IN_3_11 = 6, PREVIOUS = 1 };
enum { PYTHON_3_11 = 0x030B, NEWEST_KNOWN_PYTHON = 0x030E };

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 32;
}

static uint64_t from_interpreter_frames(void **frame_object, int depth, int previous) {
    uint64_t hash = 0;
    for (void **frame = frame_object[INTERPRETER_FRAME]; frame && depth > 0; frame = frame[previous], depth--)
        hash = mix(hash, (uintptr_t)frame[INSTRUCTION]);
    return hash;
}

static uint64_t from_frame_objects(PyObject *frame, int depth) {
    static PyObject *f_back, *f_lasti;
    if (!f_back) f_back = PyUnicode_InternFromString("f_back");
    if (!f_lasti) f_lasti = PyUnicode_InternFromString("f_lasti");
    if (!f_back || !f_lasti) return 0;
    uint64_t hash = 0;
    Py_INCREF(frame);
    for (; frame != Py_None && depth > 0; depth--) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        PyObject *instruction = PyObject_GetAttr(frame, f_lasti);
        PyObject *caller = instruction ? PyObject_GetAttr(frame, f_back) : NULL;
        if (caller) hash = mix(mix(hash, (uintptr_t)code), (uint64_t)PyLong_AsLong(instruction));
        Py_XDECREF(instruction);
        Py_DECREF(code);
        Py_DECREF(frame);
        if (!caller) return 0;
        frame = caller;
    }
    Py_DECREF(frame);
    return hash;
}

uint64_t cp_fingerprint(void *frame, int depth) {
    unsigned long version = Py_Version >> 16;
    if (version > NEWEST_KNOWN_PYTHON) return from_frame_objects(frame, depth);
    return from_interpreter_frames(frame, depth, version == PYTHON_3_11 ? PREVIOUS_IN_3_11 : PREVIOUS);
}
