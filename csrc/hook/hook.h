/* The only C that touches Python objects: the allocator that CuPy calls, and the block that it gets.
 *
 * The native route builds CuPy's MemoryPointer directly and calls CuPy through its Cython capsules. Python checks the
 * layout and the capsules first, and binds public callables in their place if they differ. Every function here needs
 * the GIL, and lets go of it before anything that can block. */
#pragma once
#include <Python.h>

#include "../core/registry.h"

/* The methods that the allocator's Python subclass provides. cupool/_alloc/callbacks.py gives their types. */
#define CP_PY_MALLOC "_malloc"
#define CP_PY_MAKE_ROOM "_recover"
#define CP_PY_FAILED "_failed"
#define CP_PY_WARN "_warn"
#define CP_PY_TELL_HOOKS "_tell_hooks"
#define CP_PY_BLOCK_ATTRIBUTE "_block_attribute"

/* The base of MemoryPool and of the host pools. */
typedef struct {
    PyObject_HEAD
    cp_registry *registry;
    bool host;
    bool direct; /* malloc may skip Python; set by Python once the native route is bound */
} Allocator;

/* It starts with the fields of CuPy's BaseMemory, from which the native type derives. */
typedef struct {
    PyObject_HEAD
    intptr_t ptr;
    size_t size;
    int device;
    cp_block *record; /* NULL once freed */
    cp_pool *pool;
    Allocator *allocator;
} Block;

/* What is known of CuPy. */
typedef struct {
    PyObject *current_stream;   /* (device) -> a stream, or None for the legacy one */
    PyObject *stream_lasts;     /* (stream) -> whether its destruction will be announced */
    PyObject *is_python_thread; /* () -> whether Python started the calling thread */
    PyObject *null_stream;
    uintptr_t null_handle; /* what handle 0 means when it is current */
    long hooks;            /* how many MemoryHooks are entered, in all threads */
    PyObject *ptr_name;
    /* The native route, or NULL: */
    int (*get_device)(int);
    PyObject *(*get_stream)(int, void *);
    PyTypeObject *block_type, *pointer_type;
    newfunc new_pointer;
    PyObject *no_arguments;
} cp_cupy_table;

extern cp_cupy_table cp_cupy;
extern PyTypeObject *cp_plain_block_type;
extern PyType_Spec cp_allocator_spec, cp_block_spec, cp_finalizer_spec;
extern PyMethodDef cp_cupy_functions[];

/* CuPy's current device. That is device 0 in a thread that has no context yet, or -1 if device 0 has none either. */
int cp_calling_device(void);
/* Names the current stream of `device`, and gives a new reference to its object, or NULL. False with an exception set.
 */
bool cp_current_stream(int device, cp_stream_name *name, PyObject **object);
/* Fills in `lasting`, which the quick way does not need. */
bool cp_find_out_if_lasting(cp_stream_name *name, PyObject *object);
/* Whether this thread is known to be one of the program's, so that it cannot be in a host callback. */
bool cp_is_programs_thread(void);

Block *cp_block_new(Allocator *allocator, int device);
/* Closes the dropped pools that a graph or a capture kept open, and tells whether any is left. */
PyObject *cp_close_orphans(PyObject *module, PyObject *unused);

/* Put these around Python code whose exceptions go nowhere. A Ctrl-C that is waiting is raised after the second. */
void cp_interrupts_defer(void);
void cp_interrupts_resume(void);
/* If the exception that is set is a KeyboardInterrupt or a SystemExit, clears it, to be raised again later. */
bool cp_interrupt_catch(void);
