#include "client/python/extension/picks.h"

#define TOO_MANY 1024 /* the library refuses this many, and an iterable may have no end */

static PyObject *as_text(PyObject *value)
{
    if (PyUnicode_Check(value))
        return Py_NewRef(value);
    if (PyIndex_Check(value) && !PyBool_Check(value))
        return PyNumber_ToBase(value, 10);
    return PyErr_Format(PyExc_TypeError, "a value to pick must be a str or an int, not %R", value);
}

static bool add_all(PyObject *distinct, PyObject *iterator)
{
    PyObject *value = NULL;
    while (PySet_Size(distinct) < TOO_MANY && (value = PyIter_Next(iterator))) {
        PyObject *text = as_text(value);
        int rc = text ? PySet_Add(distinct, text) : -1;
        Py_XDECREF(text);
        Py_DECREF(value);
        if (rc < 0)
            return false;
    }
    return !PyErr_Occurred();
}

PyObject *sbpy_picks(PyObject *pick)
{
    bool is_one = PyUnicode_Check(pick) || PyBytes_Check(pick) || PyLong_Check(pick);
    PyObject *all = is_one ? PyTuple_Pack(1, pick) : Py_NewRef(pick);
    PyObject *iterator = all ? PyObject_GetIter(all) : NULL;
    PyObject *distinct = iterator ? PySet_New(NULL) : NULL;
    PyObject *picks = distinct && add_all(distinct, iterator) ? PySequence_Tuple(distinct) : NULL;
    Py_XDECREF(distinct);
    Py_XDECREF(iterator);
    Py_XDECREF(all);
    return picks;
}

const char **sbpy_pick_values(PyObject *picks)
{
    const char **values = PyMem_Calloc((size_t)PyTuple_Size(picks) + 1, sizeof(*values));
    if (!values)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; values && i < PyTuple_Size(picks); i++) {
        if (!(values[i] = sbpy_text(PyTuple_GetItem(picks, i), "a value to pick"))) {
            PyMem_Free(values);
            return NULL;
        }
    }
    return values;
}
