/* The object that owns a registry of pools. Its `malloc` is the callable that CuPy is given. Each block holds a
 * reference to it, so the pools are closed when the last block dies. */
#include "hook.h"

#include "../relocate/recover.h"

#include <structmember.h>

/* The fields of CuPy's MemoryPointer. */
typedef struct {
    PyObject_HEAD
    void *methods;
    intptr_t ptr;
    int device;
    PyObject *mem;
} Pointer;

static cp_registry *orphans;

/* Closing */

static void close_registry(cp_registry *registry) {
    bool closed = false;
    if (cp_is_programs_thread()) {
        PyThreadState *thread = PyEval_SaveThread();
        closed = cp_registry_close(registry);
        PyEval_RestoreThread(thread);
    }
    if (closed) {
        cp_registry_destroy(registry);
    } else {
        registry->next = orphans;
        orphans = registry;
    }
}

PyObject *cp_close_orphans(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    cp_registry *registry = orphans, *next;
    for (orphans = NULL; registry; registry = next) {
        next = registry->next;
        close_registry(registry);
    }
    return PyBool_FromLong(orphans != NULL);
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    cp_registry *registry = ((Allocator *)self)->registry;
    if (registry && Py_IsInitialized()) {
        PyObject *kind, *value, *traceback;
        PyErr_Fetch(&kind, &value, &traceback);
        close_registry(registry);
        PyErr_Restore(kind, value, traceback);
    }
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

/* Allocating */

typedef struct {
    Allocator *allocator;
    PyThreadState *thread;
    bool raised;
} room_maker;

static bool make_room(void *context, int device, uint64_t size, int round) {
    room_maker *maker = context;
    PyEval_RestoreThread(maker->thread);
    PyObject *again = PyObject_CallMethod((PyObject *)maker->allocator, CP_PY_MAKE_ROOM, "iKi", CP_MAX(device, 0),
                                          (unsigned long long)size, round);
    maker->raised = !again;
    Py_XDECREF(again);
    maker->thread = PyEval_SaveThread();
    return again == Py_True;
}

static bool drop_result(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Returns false with an exception set. With `cached_only`, the block may be left without a record. */
static bool take_slowly(Block *block, size_t size, cp_stream_name stream, uint32_t site, bool cached_only) {
    PyObject *self = (PyObject *)block->allocator;
    if (orphans) Py_DECREF(cp_close_orphans(NULL, NULL));
    cp_block *record = NULL;
    room_maker maker = {block->allocator, PyEval_SaveThread(), false};
    cp_status status = cp_registry_pool(block->allocator->registry, block->device, &block->pool);
    if (!status)
        status = cached_only
                     ? cp_pool_allocate(block->pool, size, stream, site, CP_CACHED_ONLY, &record)
                     : cp_allocate(block->pool, size, stream, site, (cp_room_maker){make_room, &maker}, &record);
    PyEval_RestoreThread(maker.thread);
    block->record = record;
    if (maker.raised) return false;
    if (status && status != CP_NOT_CACHED)
        return drop_result(PyObject_CallMethod(self, CP_PY_FAILED, "iyKi", (int)status, cp_error(),
                                               (unsigned long long)size, block->device));
    if (!atomic_exchange(&block->pool->has_warning, false)) return true;
    return drop_result(PyObject_CallMethod(self, CP_PY_WARN, "i", block->device));
}

/* `primary` says that the thread's context is a primary one, without which no hit is tried. */
static Block *take(Allocator *self, size_t size, int device, bool primary, bool cached_only) {
    uint32_t (*site_of_caller)(void) = atomic_load_explicit(&cp_site_of_caller, memory_order_relaxed);
    uint32_t site = site_of_caller && !self->host ? site_of_caller() : 0;
    cp_stream_name stream;
    PyObject *object;
    if (!cp_current_stream(self->host ? cp_calling_device() : device, &stream, &object)) return NULL;
    stream.any_stream = stream.device == CP_UNKNOWN_DEVICE;
    Block *block = cp_block_new(self, device);
    if (block) {
        block->pool = cp_registry_peek(self->registry, device);
        if (block->pool && primary) block->record = cp_pool_try_allocate(block->pool, size, stream.handle, site);
        bool taken = block->record ||
                     (cp_find_out_if_lasting(&stream, object) && take_slowly(block, size, stream, site, cached_only));
        if (block->record) {
            block->ptr = (intptr_t)block->record->address;
            block->size = block->record->size;
        }
        if (!taken) Py_CLEAR(block);
    }
    Py_XDECREF(object);
    return block;
}

static PyObject *point_at(Block *block) {
    Pointer *pointer = (Pointer *)cp_cupy.new_pointer(cp_cupy.pointer_type, cp_cupy.no_arguments, NULL);
    if (!pointer) {
        Py_DECREF((PyObject *)block);
        return NULL;
    }
    Py_DECREF(pointer->mem);
    pointer->mem = (PyObject *)block;
    pointer->ptr = block->ptr;
    pointer->device = block->device;
    /* A block refers to no array, so there is no cycle to find. The collector's list would cost cache misses. */
    if (PyObject_GC_IsTracked((PyObject *)pointer)) PyObject_GC_UnTrack(pointer);
    return (PyObject *)pointer;
}

static PyObject *malloc_method(PyObject *object, PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
    Allocator *self = (Allocator *)object;
    Py_ssize_t named = names ? PyTuple_Size(names) : 0;
    if (count + named != 1 || (named && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), "size")))
        return PyErr_Format(PyExc_TypeError, "malloc() takes one argument, size");
    if (self->direct && !cp_cupy.hooks && cp_cupy.get_device && PyLong_CheckExact(arguments[0])) {
        int overflow;
        long size = PyLong_AsLongAndOverflow(arguments[0], &overflow);
        if (size > 0) {
            /* CuPy's current device is that of the thread's context, which is quicker to ask for. */
            int primary = cp_primary_device(), device = primary >= 0 ? primary : cp_cupy.get_device(0);
            if (device >= 0) {
                Block *block = take(self, (size_t)size, device, primary >= 0, false);
                return block ? point_at(block) : NULL;
            }
            PyErr_Clear(); /* Python knows better what to say, as after a fork */
        }
    }
    return PyObject_CallMethod(object, CP_PY_MALLOC, "(O)", arguments[0]);
}

/* For Python */

static bool is_open(const Allocator *self) {
    if (!self->registry) PyErr_SetString(PyExc_RuntimeError, "the pool's __init__ has not run");
    return self->registry != NULL;
}

/* Takes the address of a cp_options, and gives that of the registry. */
static PyObject *open_method(PyObject *object, PyObject *address) {
    Allocator *self = (Allocator *)object;
    const cp_options *options = PyLong_AsVoidPtr(address);
    if (!options) return NULL;
    if (self->registry) return PyErr_Format(PyExc_RuntimeError, "the pool is open already");
    self->host = cp_is_host(options->backend);
    self->registry = cp_registry_new(options);
    if (!self->registry) return PyErr_Format(PyExc_MemoryError, "%s", cp_error());
    return PyLong_FromVoidPtr(self->registry);
}

static PyObject *take_method(PyObject *object, PyObject *arguments) {
    unsigned long long size;
    int device, cached_only = 0;
    if (!is_open((Allocator *)object) || !PyArg_ParseTuple(arguments, "Ki|p", &size, &device, &cached_only))
        return NULL;
    return (PyObject *)take((Allocator *)object, CP_MAX(size, 1), device, cp_primary_device() >= 0, cached_only);
}

/* (block or None, address, the block's device, the stream, its handle, its device, whether it lasts) */
static PyObject *record_method(PyObject *object, PyObject *arguments) {
    Allocator *self = (Allocator *)object;
    PyObject *owner, *stream_object;
    unsigned long long address, handle;
    int device, stream_device, lasting;
    if (!is_open(self) || !PyArg_ParseTuple(arguments, "OKiOKip", &owner, &address, &device, &stream_object, &handle,
                                            &stream_device, &lasting))
        return NULL;
    Block *block = (Block *)owner;
    bool ours =
        (Py_TYPE(owner) == cp_cupy.block_type || Py_TYPE(owner) == cp_plain_block_type) && block->allocator == self;
    cp_block *record = ours ? block->record : NULL;
    if (stream_object == cp_cupy.null_stream) handle = cp_cupy.null_handle;
    cp_stream_name stream = {handle, stream_device, lasting, .any_stream = stream_device < 0};
    cp_pool *pool = cp_registry_peek(self->registry, device);
    PyThreadState *thread = PyEval_SaveThread();
    cp_status status = pool ? cp_pool_record(pool, record, address, stream, false)
                            : cp_fail(CP_BAD_POINTER, "%#llx is not in a live block of this pool", address);
    /* Each device has its own default streams, and the caller may mean those of the current one. If that is device 0
     * and has no context yet, its streams cannot be asked without making one. */
    int current = handle <= CU_STREAM_PER_THREAD_HANDLE ? cp_calling_device() : stream_device;
    if (!status && (current == -1 ? stream_device > 0 : current != stream_device))
        status =
            cp_pool_record(pool, record, address, (cp_stream_name){handle, current, .any_stream = current < 0}, false);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(status);
}

static PyMethodDef methods[] = {
    {"malloc", (PyCFunction)(void (*)(void))malloc_method, METH_FASTCALL | METH_KEYWORDS,
     "malloc($self, /, size)\n--\n\nAllocate `size` bytes. They go back to the pool when the result is dropped."},
    {"_open", open_method, METH_O, NULL},
    {"_take", take_method, METH_VARARGS, NULL},
    {"_record", record_method, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyMemberDef members[] = {{"_direct", T_BOOL, offsetof(Allocator, direct), 0, NULL}, {NULL, 0, 0, 0, NULL}};
static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0, NULL}};
PyType_Spec cp_allocator_spec = {"cupool._core.Allocator", sizeof(Allocator), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
