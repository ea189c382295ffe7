/* The asynchronous generators through which a message is handed out: see _async_generators.py. */
#include "client/python/extension/binding.h"

#include <dlfcn.h>

#define MODULE "slotbag._async_generators"

static PyObject *flags_name;
static PyObject *(*generator_of_frame)(PyFrameObject *frame);

bool sbpy_generators_load(void)
{
    /* Every Python since 3.11 has it, but the stable ABI may not be linked to it. */
    generator_of_frame = dlsym(RTLD_DEFAULT, "PyFrame_GetGenerator");
    if (!generator_of_frame)
        PyErr_SetString(PyExc_ImportError, "slotbag needs CPython's PyFrame_GetGenerator");
    return generator_of_frame && (flags_name = PyUnicode_InternFromString("co_flags"));
}

PyObject *sbpy_generator_of(PyObject *Py_UNUSED(module), PyObject *frame)
{
    return generator_of_frame((PyFrameObject *)frame) ?: Py_NewRef(Py_None);
}

static bool caller_is_generator(void)
{
    PyFrameObject *frame = PyEval_GetFrame();
    PyObject *code = frame ? (PyObject *)PyFrame_GetCode(frame) : NULL;
    PyObject *flags = code ? PyObject_GetAttr(code, flags_name) : NULL;
    bool is_generator = flags && PyLong_AsLong(flags) & (SBPY_GENERATOR | SBPY_ASYNC_GENERATOR);
    Py_XDECREF(flags);
    Py_XDECREF(code);
    return is_generator;
}

PyObject *sbpy_watch_generators(void)
{
    static struct sbpy_function function = {.module = MODULE, .name = "watch_callers"};
    if (caller_is_generator())
        return sbpy_call(&function, "");
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *sbpy_lease_came_through(struct sbpy_lease *self, PyObject *generators)
{
    SBPY_LOCK;
    if (!self->generators && generators != Py_None)
        self->generators = Py_NewRef(generators);
    return Py_NewRef(&self->head);
}

PyObject *sbpy_lease_watched(PyObject *lease)
{
    struct sbpy_lease *self = (struct sbpy_lease *)lease;
    if (!lease || self->generators || !sb_lease_is_message(&self->slot))
        return lease;
    PyObject *generators = sbpy_watch_generators();
    PyObject *same = generators ? sbpy_lease_came_through(self, generators) : NULL;
    Py_XDECREF(generators);
    Py_DECREF(lease);
    return same;
}

PyObject *sbpy_generators_failed(const struct sbpy_lease *lease)
{
    static struct sbpy_function function = {.module = MODULE, .name = "has_failed"};
    return sbpy_call(&function, "O", lease->generators ?: Py_None);
}
