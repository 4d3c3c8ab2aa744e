/* The object that owns a block, and frees it when it dies. */
#include "hook.h"

#include <structmember.h>

Block *cp_block_new(Allocator *allocator, int device) {
    Block *block = PyObject_Malloc(sizeof *block);
    if (!block) return (Block *)PyErr_NoMemory();
    PyObject_Init((PyObject *)block, cp_cupy.get_device && !allocator->host ? cp_cupy.block_type : cp_plain_block_type);
    block->ptr = 0;
    block->size = 0;
    block->device = device;
    block->record = NULL;
    block->pool = NULL;
    block->allocator = (Allocator *)Py_NewRef((PyObject *)allocator);
    return block;
}

/* A stream that CuPy cannot name might be any stream. */
static void or_any_stream(bool known, cp_stream_name *stream) {
    if (known) return;
    if (!cp_interrupt_catch()) PyErr_Clear();
    stream->any_stream = true;
}

/* Names the streams that are current at a free, and returns their number. In any other thread than the program's own,
 * even asking CuPy would call CUDA. */
static int current_streams(const Block *block, cp_stream_name streams[2], PyObject *objects[2]) {
    if (!cp_is_programs_thread()) return 0;
    bool host = block->allocator->host;
    int current = host || cp_device_count() > 1 ? cp_calling_device() : block->device;
    or_any_stream(cp_current_stream(host ? current : block->device, streams, objects), streams);
    if (current == CP_UNKNOWN_DEVICE) streams->any_stream = true;
    if (host || current < 0 || current == block->device) return 1;
    /* A copy from another device runs on that device's stream. */
    or_any_stream(cp_current_stream(current, streams + 1, objects + 1), streams + 1);
    return 2;
}

static void give_back(Block *block, cp_block *record) {
    cp_prefetch(record); /* among many blocks it is cold, and asking CuPy takes as long as fetching it */
    cp_stream_name streams[2];
    PyObject *objects[2];
    int count = current_streams(block, streams, objects);
    if (count != 1 || streams->any_stream || !cp_pool_try_free(block->pool, record, streams->handle)) {
        for (int i = 0; i < count; i++)
            if (!streams[i].any_stream) or_any_stream(cp_find_out_if_lasting(&streams[i], objects[i]), &streams[i]);
        PyThreadState *thread = PyEval_SaveThread();
        cp_pool_free(block->pool, record, streams, count);
        PyEval_RestoreThread(thread);
    }
    for (int i = 0; i < count; i++) Py_XDECREF(objects[i]);
}

static void tell_hooks(Block *block, const char *method, intptr_t address) {
    PyObject *result =
        PyObject_CallMethod((PyObject *)block->allocator, CP_PY_TELL_HOOKS, "sinnn", method, block->device,
                            (Py_ssize_t)block->size, (Py_ssize_t)address, (Py_ssize_t)block);
    if (!result && !cp_interrupt_catch()) PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
}

static void release(Block *block) {
    cp_block *record = block->record;
    intptr_t address = block->ptr;
    block->record = NULL;
    block->ptr = 0;
    /* At exit the driver may be gone already, and a forked child must not call it. */
    if (!record || !Py_IsInitialized() || block->pool->generation != cp_generation) return;
    /* CuPy's look-ups mistake an exception that is unwinding for their own. */
    PyObject *type = NULL, *value, *traceback;
    if (PyErr_Occurred()) PyErr_Fetch(&type, &value, &traceback);
    bool hooked = cp_cupy.hooks && !block->allocator->host;
    if (hooked) {
        cp_interrupts_defer();
        tell_hooks(block, "free_preprocess", address);
    }
    give_back(block, record);
    if (hooked) {
        tell_hooks(block, "free_postprocess", address);
        cp_interrupts_resume();
    }
    if (type) PyErr_Restore(type, value, traceback);
}

static void dealloc(PyObject *self) {
    Block *block = (Block *)self;
    PyObject *type = (PyObject *)Py_TYPE(self), *allocator = (PyObject *)block->allocator;
    release(block);
    PyObject_Free(self);
    Py_DECREF(allocator);
    Py_DECREF(type);
}

static PyObject *free_now(PyObject *self, PyObject *Py_UNUSED(unused)) {
    release((Block *)self);
    Py_RETURN_NONE;
}

static PyObject *trust_holder(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Block *block = (Block *)self;
    if (block->record) block->record->watched = true;
    Py_RETURN_NONE;
}

/* What depends on the backend is answered by the pool, in Python. */
static PyObject *ask_pool(PyObject *self, void *name) {
    return PyObject_CallMethod((PyObject *)((Block *)self)->allocator, CP_PY_BLOCK_ATTRIBUTE, "Os", self, name);
}

static PyObject *address_of(PyObject *self) { return PyLong_FromSsize_t(((Block *)self)->ptr); }

static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
    Block *block = (Block *)self;
    if (block->record && block->allocator->host)
        return PyBuffer_FillInfo(view, self, (void *)block->ptr, (Py_ssize_t)block->size, 0, flags);
    view->obj = NULL;
    PyErr_SetString(PyExc_BufferError, "only a live block of host memory has a buffer");
    return -1;
}

static PyMemberDef members[] = {
    {"ptr", T_PYSSIZET, offsetof(Block, ptr), READONLY, NULL},
    {"size", T_PYSSIZET, offsetof(Block, size), READONLY, NULL},
    {"device_id", T_INT, offsetof(Block, device), READONLY, NULL},
    {"_pool", T_OBJECT, offsetof(Block, allocator), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};
static PyGetSetDef attributes[] = {
    {"__class__", ask_pool, NULL, NULL, "__class__"},
    {"identity", ask_pool, NULL, NULL, "identity"},
    {"prefetch", ask_pool, NULL, NULL, "prefetch"},
    {"advise", ask_pool, NULL, NULL, "advise"},
    {NULL, NULL, NULL, NULL, NULL},
};
static PyMethodDef methods[] = {
    {"free", free_now, METH_NOARGS, "Return the block to its pool now. Nothing may use it afterwards."},
    {"_trust_holder", trust_holder, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc},
    {Py_tp_members, members},
    {Py_tp_getset, attributes},
    {Py_tp_methods, methods},
    {Py_nb_int, address_of},
    {Py_bf_getbuffer, get_buffer},
    {0, NULL},
};
PyType_Spec cp_block_spec = {"cupool.Block", sizeof(Block), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
