/* The object that owns a registry of pools. Its `malloc` is the callable that CuPy is given. Each block holds a
 * reference to it, so the pools are closed when the last block dies. */
#include "hook.h"

#include "../relocate/api.h"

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
        if (registry->pools[device]) cp_release_stream_refs(registry->pools[device]);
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

/* Python makes room and says how to try again, or raises the error. False with an exception set. */
static bool recover(Allocator *self, cp_status status, size_t size, int device, int failures, cp_attempt *attempt) {
    PyObject *last = PyObject_CallMethod((PyObject *)self, CP_PY_FAILED, "iyKii", (int)status, cp_error(),
                                         (unsigned long long)size, device, *attempt == CP_LAST_TRY ? -1 : failures);
    if (last == Py_True) *attempt = CP_LAST_TRY;
    Py_XDECREF(last);
    return last != NULL;
}

static bool drop_result(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

static cp_status allocate_without_gil(Block *block, size_t size, cp_stream *stream, uint32_t site, cp_attempt attempt) {
    PyObject *object = Py_XNewRef((PyObject *)stream->stream_ref); /* the pool may take the other reference */
    cp_span *span;
    PyThreadState *thread = PyEval_SaveThread();
    cp_status status = cp_registry_pool(block->allocator->registry, block->device, &block->pool);
    if (!status) status = cp_pool_allocate(block->pool, size, stream, site, attempt, &span);
    PyEval_RestoreThread(thread);
    Py_XDECREF((PyObject *)stream->stream_ref);
    stream->stream_ref = object;
    if (!status) block->span = span;
    return status;
}

/* Returns false with an exception set. With CP_CACHED_ONLY, the block may be left without a span. */
static bool take_slowly(Block *block, size_t size, cp_stream *stream, uint32_t site, cp_attempt attempt) {
    PyObject *self = (PyObject *)block->allocator;
    if (!cp_stream_prepare(stream)) return false;
    if (cp_open_captures && !drop_result(PyObject_CallMethod(self, CP_PY_END_ABANDONED_CAPTURES, NULL))) return false;
    if (orphans) Py_DECREF(cp_close_orphans(NULL, NULL));
    for (int failures = 0;; failures++) {
        cp_status status = allocate_without_gil(block, size, stream, site, attempt);
        if (status == CP_OK || status == CP_NOT_CACHED) break;
        if (!recover(block->allocator, status, size, block->device, failures, &attempt)) return false;
    }
    cp_release_stream_refs(block->pool);
    return !cp_pool_take_news(block->pool) || drop_result(PyObject_CallMethod(self, CP_PY_WARN, "i", block->device));
}

/* `primary` says that the thread's context is a primary one, without which no hit is tried. */
static Block *take(Allocator *self, size_t size, int device, bool primary, cp_attempt attempt) {
    uint32_t (*site_of_caller)(void) = atomic_load_explicit(&cp_site_of_caller, memory_order_relaxed);
    uint32_t site = site_of_caller && !self->host ? site_of_caller() : 0;
    cp_stream stream;
    if (!cp_current_stream(self->host ? cp_calling_device() : device, &stream)) return NULL;
    stream.any_stream = stream.device == CP_UNKNOWN_DEVICE;
    Block *block = cp_block_new(self, device);
    if (block) {
        block->pool = cp_registry_peek(self->registry, device);
        if (block->pool && primary) block->span = cp_pool_try_allocate(block->pool, size, stream.handle, site);
        bool failed = !block->span && !take_slowly(block, size, &stream, site, attempt);
        if (block->span) {
            block->ptr = (intptr_t)block->span->address;
            block->size = block->span->size;
        }
        if (failed) Py_CLEAR(block);
    }
    Py_XDECREF((PyObject *)stream.stream_ref);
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
                Block *block = take(self, (size_t)size, device, primary >= 0, CP_FIRST_TRY);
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
    int backend, always_compact;
    unsigned long long limit, cache_limit, overflow;
    if (!PyArg_ParseTuple(arguments, "iKdKddKp", &backend, &limit, &options.limit_fraction, &cache_limit,
                          &options.slack, &options.move_budget, &overflow, &always_compact))
        return NULL;
    if (self->registry) return PyErr_Format(PyExc_RuntimeError, "the pool is open already");
    options.backend = (cp_backend)backend;
    options.limit = limit;
    options.cache_limit = cache_limit;
    options.overflow = overflow;
    options.always_compact = always_compact;
    self->host = cp_is_host(options.backend);
    self->registry = cp_registry_new(&options);
    if (!self->registry) return PyErr_Format(PyExc_MemoryError, "%s", cp_error());
    return PyLong_FromVoidPtr(self->registry);
}

static PyObject *take_method(PyObject *object, PyObject *arguments) {
    unsigned long long size;
    int device, cached_only = 0;
    if (!is_open((Allocator *)object) || !PyArg_ParseTuple(arguments, "Ki|p", &size, &device, &cached_only))
        return NULL;
    return (PyObject *)take((Allocator *)object, CP_MAX(size, 1), device, cp_primary_device() >= 0,
                            cached_only ? CP_CACHED_ONLY : CP_FIRST_TRY);
}

/* (block or None, address, the block's device, the stream or its stream_ref, its handle, its device, whether it lasts)
 */
static PyObject *record_method(PyObject *object, PyObject *arguments) {
    Allocator *self = (Allocator *)object;
    PyObject *owner, *stream_ref;
    unsigned long long address, handle;
    int device, stream_device, owned;
    if (!is_open(self) || !PyArg_ParseTuple(arguments, "OKiOKip", &owner, &address, &device, &stream_ref, &handle,
                                            &stream_device, &owned))
        return NULL;
    Block *block = (Block *)owner;
    bool ours =
        (Py_TYPE(owner) == cp_cupy.block_type || Py_TYPE(owner) == cp_plain_block_type) && block->allocator == self;
    cp_span *span = ours ? block->span : NULL;
    if (stream_ref == cp_cupy.null_stream) handle = cp_cupy.null_handle;
    cp_stream stream = {handle, stream_device, stream_device < 0, owned, Py_NewRef(stream_ref)};
    cp_pool *pool = cp_registry_peek(self->registry, device);
    PyThreadState *thread = PyEval_SaveThread();
    cp_status status = pool ? cp_pool_record(pool, span, address, &stream)
                            : cp_fail(CP_BAD_POINTER, "%#llx is not in a live block of this pool", address);
    /* Each device has its own default streams, and the caller may mean those of the current one. If that is device 0
     * and has no context yet, its streams cannot be asked without making one. */
    int current = handle <= CU_STREAM_PER_THREAD_HANDLE ? cp_calling_device() : stream_device;
    if (!status && (current == -1 ? stream_device > 0 : current != stream_device))
        status = cp_pool_record(pool, span, address, &(cp_stream){handle, current, .any_stream = current < 0});
    PyEval_RestoreThread(thread);
    Py_XDECREF((PyObject *)stream.stream_ref);
    return PyLong_FromLong(status);
}

/* Whether `expected` still lists every other thread, as {id: (frame, frame.f_lasti)}. It runs no Python code. */
static bool threads_stand_still(PyObject *expected) {
    PyObject *list_frames = PySys_GetObject("_current_frames");
    PyObject *frames = list_frames ? PyObject_CallNoArgs(list_frames) : NULL, *id, *entry;
    bool still = frames && PyDict_Size(frames) == PyDict_Size(expected) + 1;
    for (Py_ssize_t at = 0; still && PyDict_Next(expected, &at, &id, &entry);) {
        PyObject *frame = PyDict_GetItem(frames, id);
        PyObject *now = frame ? Py_BuildValue("ON", frame, PyObject_GetAttrString(frame, "f_lasti")) : NULL;
        still = now && PyObject_RichCompareBool(now, entry, Py_EQ) == 1;
        Py_XDECREF(now);
    }
    Py_XDECREF(frames);
    return still;
}

/* Compacts, or with 0 bytes wanted makes headroom. It keeps the GIL throughout, so no Python thread can wake. Returns
 * the status, or None if one has moved already. */
static PyObject *relocate_method(PyObject *object, PyObject *arguments) {
    Allocator *self = (Allocator *)object;
    int device;
    unsigned long long wanted;
    PyObject *threads;
    if (!is_open(self) || !PyArg_ParseTuple(arguments, "iKO!", &device, &wanted, &PyDict_Type, &threads)) return NULL;
    cp_pool *pool = cp_registry_peek(self->registry, device);
    if (!pool || !threads_stand_still(threads)) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    uint64_t gained;
    return PyLong_FromLong(wanted ? cp_pool_compact(pool, wanted, &gained) : cp_pool_make_headroom(pool));
}

static PyObject *let_go_method(PyObject *object, PyObject *Py_UNUSED(unused)) {
    Allocator *self = (Allocator *)object;
    for (int device = 0; self->registry && device < CP_MAX_DEVICES; device++)
        if (self->registry->pools[device]) cp_release_stream_refs(self->registry->pools[device]);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"malloc", (PyCFunction)(void (*)(void))malloc_method, METH_FASTCALL | METH_KEYWORDS,
     "malloc($self, /, size)\n--\n\nAllocate `size` bytes. They go back to the pool when the result is dropped."},
    {"_open", open_method, METH_VARARGS, NULL},
    {"_take", take_method, METH_VARARGS, NULL},
    {"_record", record_method, METH_VARARGS, NULL},
    {"_relocate_with_gil", relocate_method, METH_VARARGS, NULL},
    {"_let_go_of_streams", let_go_method, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyMemberDef members[] = {{"_direct", T_BOOL, offsetof(Allocator, direct), 0, NULL}, {NULL, 0, 0, 0, NULL}};
static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0, NULL}};
PyType_Spec cp_allocator_spec = {"cupool._core.Allocator", sizeof(Allocator), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
