#include <Python.h>

#include "fingerprint.h"

#include <stdbool.h>

/* An attribute of frames. Calling its descriptor saves looking the name up for every frame. */
typedef struct {
    PyObject *descriptor;
    descrgetfunc get;
} attribute;

static attribute f_back, f_lasti;

static bool find(attribute *found, PyObject *frame, const char *name) {
    if (!found->descriptor) found->descriptor = PyObject_GetAttrString((PyObject *)Py_TYPE(frame), name);
    if (found->descriptor && !found->get)
        *(void **)&found->get = PyType_GetSlot(Py_TYPE(found->descriptor), Py_tp_descr_get);
    return found->get != NULL;
}

static PyObject *value_of(const attribute *wanted, PyObject *frame) {
    return wanted->get(wanted->descriptor, frame, NULL);
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 32;
}

uint64_t cp_fingerprint(void *innermost, int depth) {
    PyObject *frame = innermost;
    if (!find(&f_back, frame, "f_back") || !find(&f_lasti, frame, "f_lasti")) return 0;
    uint64_t hash = 0;
    Py_INCREF(frame);
    for (; frame != Py_None && depth > 0; depth--) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        PyObject *instruction = value_of(&f_lasti, frame);
        PyObject *caller = instruction ? value_of(&f_back, frame) : NULL;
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
