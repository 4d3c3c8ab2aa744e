/* Keeps Ctrl-C from being lost. Python raises it in whatever code runs next, and drops it if that is a finalizer or a
 * weak reference's callback. Here it is caught instead, and raised again once the finalizer is over. */
#include "hook.h"

#include <structmember.h>

static PyObject *deferred; /* the exception that is still to be raised */
static bool scheduled;
static _Thread_local int depth; /* how many cp_interrupts_defer calls are open */

/* Python calls this in the main thread, between two instructions. */
static int raise_deferred(void *Py_UNUSED(unused)) {
    scheduled = false;
    if (depth || !deferred) return 0;
    PyObject *exception = deferred;
    deferred = NULL;
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
    return -1;
}

static void schedule(void) {
    if (deferred && !depth && !scheduled) scheduled = Py_AddPendingCall(raise_deferred, NULL) == 0;
}

static void defer_current_exception(void) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    PyObject *earlier = deferred;
    deferred = exception;
    Py_XDECREF(earlier);
    Py_XDECREF(traceback);
    Py_XDECREF(type);
    schedule();
}

bool cp_interrupt_catch(void) {
    if (!PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) && !PyErr_ExceptionMatches(PyExc_SystemExit)) return false;
    defer_current_exception();
    return true;
}

void cp_interrupts_defer(void) {
    depth++;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyErr_CheckSignals() < 0) defer_current_exception();
    PyErr_Restore(type, value, traceback);
}

void cp_interrupts_resume(void) {
    depth--;
    schedule();
}

/* Finalizer(function) calls the function, and calls it again if it was interrupted. In a class it is a method.
 * Finalizer(function, then) goes on to call `then` just once, with the same arguments. */

typedef struct {
    PyObject_HEAD
    PyObject *function, *then;
    PyObject *method_type;
} Finalizer;

static PyObject *finalizer_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(names)) {
    PyObject *function, *then = NULL;
    if (!PyArg_ParseTuple(arguments, "O|O", &function, &then)) return NULL;
    PyObject *types = PyImport_ImportModule("types");
    if (!types) return NULL;
    Finalizer *self = (Finalizer *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->function = Py_NewRef(function);
        self->then = Py_XNewRef(then);
        self->method_type = PyObject_GetAttrString(types, "MethodType");
        if (!self->method_type) Py_CLEAR(self);
    }
    Py_DECREF(types);
    return (PyObject *)self;
}

static void finalizer_dealloc(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    Py_DECREF(((Finalizer *)self)->function);
    Py_XDECREF(((Finalizer *)self)->then);
    Py_XDECREF(((Finalizer *)self)->method_type);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *finalizer_call(PyObject *self, PyObject *arguments, PyObject *names) {
    PyObject *function = ((Finalizer *)self)->function;
    cp_interrupts_defer();
    PyObject *result = PyObject_Call(function, arguments, names);
    if (!result && cp_interrupt_catch()) result = PyObject_Call(function, arguments, names);
    /* A second Ctrl-C gives up on the function, which may be stuck. */
    if (!result && cp_interrupt_catch()) result = Py_NewRef(Py_None);
    PyObject *then = ((Finalizer *)self)->then;
    if (result && then) {
        Py_DECREF(result);
        result = PyObject_Call(then, arguments, names);
    }
    cp_interrupts_resume();
    return result;
}

static PyObject *finalizer_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    if (!instance || instance == Py_None) return Py_NewRef(self);
    return PyObject_CallFunctionObjArgs(((Finalizer *)self)->method_type, self, instance, NULL);
}

static PyMemberDef members[] = {
    {"__wrapped__", T_OBJECT, offsetof(Finalizer, function), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};
static PyType_Slot slots[] = {
    {Py_tp_new, finalizer_new},        {Py_tp_dealloc, finalizer_dealloc}, {Py_tp_call, finalizer_call},
    {Py_tp_descr_get, finalizer_bind}, {Py_tp_members, members},           {0, NULL},
};
/* As a method descriptor, it is called without making a bound method first. */
PyType_Spec cp_finalizer_spec = {"cupool._core.Finalizer", sizeof(Finalizer), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR, slots};
