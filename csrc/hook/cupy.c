/* Binding to CuPy, and asking it for the current stream. */
#include "api.h"
#include "hook.h"

cp_cupy_table cp_cupy;
PyTypeObject *cp_plain_block_type;

int cp_calling_device(void) {
    int device = cp_current_device();
    uint64_t active = 0;
    if (device != -1 || !cp_device_count()) return device;
    return cp_find_active_devices(&active) ? CP_UNKNOWN_DEVICE : active & 1 ? 0 : -1;
}

bool cp_current_stream(int device, cp_stream_name *name, PyObject **result) {
    *name = (cp_stream_name){.device = device};
    *result = NULL;
    if (device < 0 || !cp_cupy.current_stream) return true;
    struct {
        int given, device;
    } optional = {1, device}; /* how Cython passes a default argument */
    PyObject *object = cp_cupy.get_stream ? cp_cupy.get_stream(0, &optional)
                                          : PyObject_CallFunction(cp_cupy.current_stream, "i", device);
    if (!object) return false;
    if (object != cp_cupy.null_stream && object != Py_None) {
        PyObject *handle = PyObject_GetAttr(object, cp_cupy.ptr_name);
        name->handle = handle ? PyLong_AsSize_t(handle) : (size_t)-1;
        Py_XDECREF(handle);
        if (name->handle == (size_t)-1 && PyErr_Occurred()) {
            Py_DECREF(object);
            return false;
        }
    }
    if (!name->handle) name->handle = cp_cupy.null_handle;
    *result = object;
    return true;
}

/* 1, 0, or -1 with an exception set. */
static int truth_of(PyObject *answer) {
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static void end_thread(PyObject *Py_UNUSED(capsule)) {
    if (Py_IsInitialized()) cp_announce_thread_end();
}

/* Python clears a thread's dictionary in that thread, just before it ends. */
static bool watch_thread(void) {
    PyObject *dictionary = PyThreadState_GetDict();
    if (!dictionary || PyDict_GetItemString(dictionary, "cupool")) return true;
    PyObject *capsule = PyCapsule_New(&cp_cupy, NULL, end_thread);
    bool stored = capsule && PyDict_SetItemString(dictionary, "cupool", capsule) == 0;
    Py_XDECREF(capsule);
    return stored;
}

bool cp_find_out_if_lasting(cp_stream_name *name, PyObject *object) {
    if (name->handle <= CU_STREAM_PER_THREAD_HANDLE)
        return name->handle != CU_STREAM_PER_THREAD_HANDLE || watch_thread();
    int lasts = truth_of(PyObject_CallFunctionObjArgs(cp_cupy.stream_lasts, object, NULL));
    name->lasting = lasts == 1;
    return lasts >= 0;
}

bool cp_is_programs_thread(void) {
    cp_thread_info *thread = cp_this_thread();
    if (thread->may_call_cuda || !cp_cupy.is_python_thread) return thread->may_call_cuda;
    int answer = truth_of(PyObject_CallNoArgs(cp_cupy.is_python_thread));
    if (answer < 0 && !cp_interrupt_catch()) PyErr_Clear();
    return thread->may_call_cuda = answer == 1;
}

static void replace(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    *slot = Py_NewRef(value);
    Py_XDECREF(old);
}

static PyObject *bind_streams(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *current_stream, *stream_lasts, *is_python_thread, *null_stream;
    unsigned long long null_handle;
    if (!PyArg_ParseTuple(arguments, "OOOOK", &current_stream, &stream_lasts, &is_python_thread, &null_stream,
                          &null_handle))
        return NULL;
    replace(&cp_cupy.current_stream, current_stream);
    replace(&cp_cupy.stream_lasts, stream_lasts);
    replace(&cp_cupy.is_python_thread, is_python_thread);
    replace(&cp_cupy.null_stream, null_stream);
    cp_cupy.null_handle = null_handle;
    Py_RETURN_NONE;
}

static PyObject *bind_native(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *base, *pointer, *get_device, *get_stream;
    const char *device_signature, *stream_signature;
    if (!PyArg_ParseTuple(arguments, "O!O!(Os)(Os)", &PyType_Type, &base, &PyType_Type, &pointer, &get_device,
                          &device_signature, &get_stream, &stream_signature))
        return NULL;
    void *device_function = PyCapsule_GetPointer(get_device, device_signature);
    void *stream_function = device_function ? PyCapsule_GetPointer(get_stream, stream_signature) : NULL;
    if (!stream_function) return NULL;
    if (!cp_cupy.block_type) cp_cupy.block_type = (PyTypeObject *)PyType_FromSpecWithBases(&cp_block_spec, base);
    if (!cp_cupy.block_type) return NULL;
    replace((PyObject **)&cp_cupy.pointer_type, pointer);
    cp_cupy.new_pointer = PyType_GetSlot(cp_cupy.pointer_type, Py_tp_new);
    cp_cupy.get_device = device_function;
    cp_cupy.get_stream = stream_function;
    Py_RETURN_NONE;
}

static PyObject *unbind_native(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    cp_cupy.get_device = NULL;
    cp_cupy.get_stream = NULL;
    Py_RETURN_NONE;
}

/* For the self-check: what the capsules say. */
static PyObject *probe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    cp_stream_name name;
    PyObject *stream;
    int device = cp_cupy.get_device ? cp_cupy.get_device(0) : -1;
    if (device < 0) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return cp_current_stream(device, &name, &stream) ? Py_BuildValue("iN", device, stream) : NULL;
}

static PyObject *count_hooks(PyObject *Py_UNUSED(module), PyObject *count) {
    long value = PyLong_AsLong(count);
    if (value == -1 && PyErr_Occurred()) return NULL;
    cp_cupy.hooks = value;
    Py_RETURN_NONE;
}

static PyObject *may_call_cuda(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(cp_is_programs_thread());
}

PyMethodDef cp_cupy_functions[] = {
    {"bind_streams", bind_streams, METH_VARARGS, NULL},
    {"bind_native", bind_native, METH_VARARGS, NULL},
    {"unbind_native", unbind_native, METH_NOARGS, NULL},
    {"probe", probe, METH_NOARGS, NULL},
    {"count_hooks", count_hooks, METH_O, NULL},
    {"may_call_cuda", may_call_cuda, METH_NOARGS, NULL},
    {"close_orphans", cp_close_orphans, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static bool add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added;
}

static bool publish(PyObject *module) {
    cp_cupy.ptr_name = PyUnicode_InternFromString("ptr");
    if (!cp_cupy.ptr_name) return false;
    cp_cupy.no_arguments = PyTuple_New(0);
    if (!cp_cupy.no_arguments) return false;
    cp_plain_block_type = (PyTypeObject *)PyType_FromSpec(&cp_block_spec);
    if (!cp_plain_block_type) return false;
    if (!add_type(module, &cp_allocator_spec) || !add_type(module, &cp_finalizer_spec)) return false;
    return PyModule_AddFunctions(module, cp_cupy_functions) == 0;
}

/* cffi lets go of the GIL around every call, so this takes it back. The caller finds out what is missing. */
void cp_hook_publish(void) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("cupool._core");
    if (!module || !publish(module)) PyErr_WriteUnraisable(module);
    Py_XDECREF(module);
    PyGILState_Release(gil);
}
