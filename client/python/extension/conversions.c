/* Arguments from Python, and errors to it. */
#include "client/python/extension/binding.h"

PyObject *sbpy_raise_text(int rc, const char *text)
{
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    if (!message)
        return NULL;
    /* OSError picks its own subclass by the number. A timeout of 0 is a timeout like any other. */
    PyObject *error =
        rc == -EINVAL
            ? PyObject_CallFunction(PyExc_ValueError, "N", message)
            : PyObject_CallFunction(PyExc_OSError, "iN", rc == -EAGAIN ? ETIMEDOUT : -rc, message);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

static bool refuse(const struct sbpy_signature *signature, const char *why)
{
    PyErr_Format(PyExc_TypeError, "%s() %s", signature->function, why);
    return false;
}

bool sbpy_parse(const struct sbpy_signature *signature, PyObject *const *args, Py_ssize_t count,
                PyObject *keywords, PyObject *values[])
{
    const char *const *names = signature->names;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!names[i])
            return refuse(signature, "got too many arguments");
        values[i] = args[i];
    }
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        size_t at = 0;
        while (names[at] && PyUnicode_CompareWithASCIIString(keyword, names[at]) != 0)
            at++;
        if (!names[at] || values[at]) {
            PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", signature->function,
                         names[at] ? "multiple values for" : "an unexpected keyword", keyword);
            return false;
        }
        values[at] = args[count + i];
    }
    for (Py_ssize_t i = 0; i < signature->required; i++)
        if (!values[i])
            return refuse(signature, "is missing its first argument");
    return true;
}

bool sbpy_timeout_ms(PyObject *seconds, int *timeout_ms)
{
    *timeout_ms = -1;
    if (!seconds || seconds == Py_None)
        return true;
    double ms = PyFloat_AsDouble(seconds) * 1000;
    if (!(ms >= 0)) {
        if (!PyErr_Occurred())
            PyErr_Format(PyExc_ValueError, "timeout is %R; None waits without limit", seconds);
        return false;
    }
    if (ms < INT_MAX)
        *timeout_ms = (int)ms + ((int)ms < ms);
    return true;
}

bool sbpy_size(PyObject *number, const char *what, size_t *size)
{
    Py_ssize_t value = PyNumber_AsSsize_t(number, NULL);
    if (value < 0 && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "%s must not be negative", what);
    *size = (size_t)value;
    return value >= 0;
}

const char *sbpy_text(PyObject *string, const char *what)
{
    if (!PyUnicode_CheckExact(string) && !PyUnicode_Check(string)) {
        PyErr_Format(PyExc_TypeError, "%s must be a str, not %R", what, Py_TYPE(string));
        return NULL;
    }
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(string, &length);
    if (!text || strlen(text) == (size_t)length)
        return text;
    PyErr_Format(PyExc_ValueError, "%s has a null character", what);
    return NULL;
}

int sbpy_queue(struct slotbag *pool, PyObject *name)
{
    const char *text = sbpy_text(name, "a queue's name");
    if (!text)
        return -1;
    int queue = slotbag_queue(pool, text);
    if (queue >= 0)
        return queue;
    sbpy_raise(-EINVAL);
    return -1;
}

void sbpy_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}
