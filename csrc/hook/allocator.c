/* The object that owns a registry of pools. Its `malloc` is the callable that CuPy is given. Each block holds a
 * reference to it, so the pools are closed when the last block dies. */
#include "hook.h"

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
    PyThreadState *thread = PyEval_SaveThread();
    bool closed = cp_registry_close(registry);
    PyEval_RestoreThread(thread);
    for (int device = 0; device < CP_MAX_DEVICES; device++)
        if (registry->pools[device]) cp_release_keepers(registry->pools[device]);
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
    Py_RETURN_NONE;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    cp_registry *registry = ((Allocator *)self)->registry;
    if (registry && Py_IsInitialized()) close_registry(registry);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

/* Allocating */

/* Python raises the error, or returns if the call is worth repeating. */
static bool recover(Allocator *self, cp_status status, size_t size, int device, int attempt) {
    PyObject *result = PyObject_CallMethod((PyObject *)self, CP_PY_FAILED, "iyKii", (int)status, cp_error(),
                                           (unsigned long long)size, device, attempt);
    Py_XDECREF(result);
    return result != NULL;
}

/* Returns false with an exception set. With `cached_only`, the block may be left without a span. */
static bool take_slowly(Block *block, size_t size, cp_stream *stream, uint32_t site, bool cached_only) {
    Allocator *self = block->allocator;
    if (!cp_stream_prepare(stream)) return false;
    if (cp_open_captures) {
        PyObject *result = PyObject_CallMethod((PyObject *)self, CP_PY_END_ABANDONED_CAPTURES, NULL);
        if (!result) return false;
        Py_DECREF(result);
    }
    if (orphans) Py_DECREF(cp_close_orphans(NULL, NULL));
    for (int attempt = 0;; attempt++) {
        PyObject *object = Py_XNewRef((PyObject *)stream->keeper); /* the pool may take the other reference */
        cp_span *span;
        PyThreadState *thread = PyEval_SaveThread();
        cp_status status = cp_registry_pool(self->registry, block->device, &block->pool);
        if (!status) status = cp_pool_allocate(block->pool, size, stream, site, cached_only, &span);
        PyEval_RestoreThread(thread);
        Py_XDECREF((PyObject *)stream->keeper);
        stream->keeper = object;
        if (!status) block->span = span;
        bool done = status <= CP_NOT_NOW, again = !done && recover(self, status, size, block->device, attempt);
        if (done) cp_release_keepers(block->pool);
        if (!again) return done;
    }
}

static Block *take(Allocator *self, size_t size, int device, bool cached_only) {
    uint32_t (*site_of_caller)(void) = atomic_load_explicit(&cp_site_of_caller, memory_order_relaxed);
    uint32_t site = site_of_caller && !self->host ? site_of_caller() : 0;
    cp_stream stream;
    if (!cp_current_stream(self->host ? cp_calling_device() : device, &stream)) return NULL;
    stream.unseen = stream.device == CP_UNKNOWN_DEVICE;
    Block *block = cp_block_new(self, device);
    if (block && (block->pool = cp_registry_peek(self->registry, device)))
        block->span = cp_pool_try_allocate(block->pool, size, stream.handle, site);
    if (block && !block->span && !take_slowly(block, size, &stream, site, cached_only)) Py_CLEAR(block);
    if (block && block->span) {
        block->ptr = (intptr_t)block->span->address;
        block->size = block->span->size;
    }
    Py_XDECREF((PyObject *)stream.keeper);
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
            int device = cp_cupy.get_device(0);
            if (device >= 0) {
                Block *block = take(self, (size_t)size, device, false);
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

static PyObject *open_method(PyObject *object, PyObject *arguments) {
    Allocator *self = (Allocator *)object;
    cp_options options;
    int backend;
    unsigned long long limit, cache_limit;
    if (!PyArg_ParseTuple(arguments, "iKdKd", &backend, &limit, &options.limit_fraction, &cache_limit, &options.slack))
        return NULL;
    if (self->registry) return PyErr_Format(PyExc_RuntimeError, "the pool is open already");
    options.backend = (cp_backend)backend;
    options.limit = limit;
    options.cache_limit = cache_limit;
    self->host = cp_is_host(options.backend);
    if (!(self->registry = cp_registry_new(&options))) return PyErr_Format(PyExc_MemoryError, "%s", cp_error());
    return PyLong_FromVoidPtr(self->registry);
}

static PyObject *take_method(PyObject *object, PyObject *arguments) {
    unsigned long long size;
    int device, cached_only = 0;
    if (!is_open((Allocator *)object) || !PyArg_ParseTuple(arguments, "Ki|p", &size, &device, &cached_only))
        return NULL;
    return (PyObject *)take((Allocator *)object, CP_MAX(size, 1), device, cached_only);
}

/* (block or None, address, the block's device, the stream or its keeper, its handle, its device, whether it lasts) */
static PyObject *record_method(PyObject *object, PyObject *arguments) {
    Allocator *self = (Allocator *)object;
    PyObject *owner, *keeper;
    unsigned long long address, handle;
    int device, stream_device, lasting;
    if (!is_open(self) ||
        !PyArg_ParseTuple(arguments, "OKiOKip", &owner, &address, &device, &keeper, &handle, &stream_device, &lasting))
        return NULL;
    Block *block = (Block *)owner;
    bool ours =
        (Py_TYPE(owner) == cp_cupy.block_type || Py_TYPE(owner) == cp_plain_block_type) && block->allocator == self;
    cp_span *span = ours ? block->span : NULL;
    if (keeper == cp_cupy.null_stream) handle = cp_cupy.null_handle;
    cp_stream stream = {handle, stream_device, stream_device < 0, lasting, Py_NewRef(keeper)};
    cp_pool *pool = cp_registry_peek(self->registry, device);
    PyThreadState *thread = PyEval_SaveThread();
    cp_status status = pool ? cp_pool_record(pool, span, address, &stream)
                            : cp_fail(CP_BAD_POINTER, "%#llx is not in a live block of this pool", address);
    /* Each device has its own default streams, and the caller may mean those of the current one. If that is device 0
     * and has no context yet, its streams cannot be asked without making one. */
    int current = handle <= CU_STREAM_PER_THREAD_HANDLE ? cp_calling_device() : stream_device;
    if (!status && (current == -1 ? stream_device > 0 : current != stream_device))
        status = cp_pool_record(pool, span, address, &(cp_stream){handle, current, .unseen = current < 0});
    PyEval_RestoreThread(thread);
    Py_XDECREF((PyObject *)stream.keeper);
    return PyLong_FromLong(status);
}

static PyObject *let_go_method(PyObject *object, PyObject *Py_UNUSED(unused)) {
    Allocator *self = (Allocator *)object;
    for (int device = 0; self->registry && device < CP_MAX_DEVICES; device++)
        if (self->registry->pools[device]) cp_release_keepers(self->registry->pools[device]);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"malloc", (PyCFunction)(void (*)(void))malloc_method, METH_FASTCALL | METH_KEYWORDS,
     "malloc($self, /, size)\n--\n\nAllocate `size` bytes. They go back to the pool when the result is dropped."},
    {"_open", open_method, METH_VARARGS, NULL},
    {"_take", take_method, METH_VARARGS, NULL},
    {"_record", record_method, METH_VARARGS, NULL},
    {"_let_go_of_streams", let_go_method, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyMemberDef members[] = {{"_direct", T_BOOL, offsetof(Allocator, direct), 0, NULL}, {NULL, 0, 0, 0, NULL}};
static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0, NULL}};
PyType_Spec cp_allocator_spec = {"cupool._core.Allocator", sizeof(Allocator), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
