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

PyObject *sbpy_raise_receive(int rc)
{
    return rc == -EPIPE ? PyErr_Format(PyExc_EOFError, "%s", slotbag_errmsg()) : sbpy_raise(rc);
}

bool sbpy_parse(const struct sbpy_signature *signature, PyObject *const *args, Py_ssize_t count,
                PyObject *keywords, PyObject *values[])
{
    const char *const *names = signature->names;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!names[i + signature->keyword_only]) {
            PyErr_Format(PyExc_TypeError, "%s() got too many arguments", signature->function);
            return false;
        }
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
    for (Py_ssize_t i = 0; i < signature->required; i++) {
        if (!values[i]) {
            PyErr_Format(PyExc_TypeError, "%s() needs the argument '%s'", signature->function,
                         names[i]);
            return false;
        }
    }
    return true;
}

/* After the failure to read it as a number. */
static double seconds_of_timedelta(PyObject *time)
{
    if (!PyErr_ExceptionMatches(PyExc_TypeError))
        return -1;
    PyErr_Clear();
    PyObject *total =
        PyObject_HasAttrString(time, "total_seconds")
            ? PyObject_CallMethod(time, "total_seconds", NULL)
            : PyErr_Format(PyExc_TypeError, "timeout must be seconds or a timedelta, not %R", time);
    double seconds = total ? PyFloat_AsDouble(total) : -1;
    Py_XDECREF(total);
    return seconds;
}

bool sbpy_timeout_ms(PyObject *seconds, int *timeout_ms)
{
    *timeout_ms = -1;
    if (!seconds || seconds == Py_None)
        return true;
    double ms = PyFloat_AsDouble(seconds) * 1000;
    if (ms < 0 && PyErr_Occurred())
        ms = seconds_of_timedelta(seconds) * 1000;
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
    if (!PyLong_CheckExact(number) && !PyIndex_Check(number)) {
        PyErr_Format(PyExc_TypeError, "%s must be an int, not %R", what, Py_TYPE(number));
        return false;
    }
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
        return Py_IS_TYPE(name, sbpy_await_all_type.object) ? queue | SB_AWAIT_ALL : queue;
    sbpy_raise(-EINVAL);
    return -1;
}

size_t sbpy_queues(struct slotbag *pool, PyObject *names, int queues[SB_MAX_QUEUES])
{
    if (PyUnicode_CheckExact(names) || PyUnicode_Check(names))
        return (queues[0] = sbpy_queue(pool, names)) >= 0;
    bool is_list = PyList_Check(names);
    if (!is_list && !PyTuple_Check(names)) {
        PyErr_Format(PyExc_TypeError, "expected a queue's name, or a list of them, not %R",
                     Py_TYPE(names));
        return 0;
    }
    Py_ssize_t count = is_list ? PyList_Size(names) : PyTuple_Size(names);
    if (count == 0 || count > SB_MAX_QUEUES) {
        PyErr_Format(PyExc_ValueError, "expected from 1 to %d queues, not %zd", SB_MAX_QUEUES,
                     count);
        return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *name = is_list ? sbpy_list_item(names, i) : Py_NewRef(PyTuple_GetItem(names, i));
        queues[i] = name ? sbpy_queue(pool, name) : -1;
        Py_XDECREF(name);
        if (queues[i] < 0)
            return 0;
    }
    return (size_t)count;
}

PyObject *sbpy_list_item(PyObject *list, Py_ssize_t index)
{
#ifdef Py_GIL_DISABLED
    return PyList_GetItemRef(list, index);
#else
    return Py_XNewRef(PyList_GetItem(list, index));
#endif
}

PyObject *sbpy_call_with(struct sbpy_function *function, PyObject *args, PyObject *keywords)
{
    SBPY_UNLOCK;
    PyObject *object = function->object;
    if (args && !object) {
        PyObject *module = PyImport_ImportModule(function->module);
        function->object = object = module ? PyObject_GetAttrString(module, function->name) : NULL;
        Py_XDECREF(module);
    }
    PyObject *result = args && object ? PyObject_Call(object, args, keywords) : NULL;
    Py_XDECREF(args);
    return result;
}

int sbpy_has_gevent(void)
{
    static PyObject *gevent;
    if (!gevent && !(gevent = PyUnicode_InternFromString("gevent")))
        return -1;
    return PyDict_Contains(PyImport_GetModuleDict(), gevent);
}

void sbpy_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}
