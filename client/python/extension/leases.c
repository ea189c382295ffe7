/*
 * slotbag.Leases. In Python, an exception from a signal handler could end its __exit__ half way,
 * and leave the remaining slots held.
 */
#include "client/python/extension/binding.h"

PyObject *sbpy_lease_list(struct sbpy_member *member, struct slotbag_lease slots[], size_t n)
{
    PyObject *list = PyObject_CallNoArgs((PyObject *)sbpy_leases_type.object);
    for (size_t i = 0; i < n; i++) {
        if (!list) {
            slotbag_return(member->pool, &slots[i]);
            continue;
        }
        PyObject *lease = sbpy_lease_new(member, &slots[i]);
        if (!lease || PyList_Append(list, lease) < 0)
            Py_CLEAR(list);
        Py_XDECREF(lease);
    }
    return list;
}

static PyObject *leases_enter(PyObject *self, PyObject *Py_UNUSED(none))
{
    return Py_NewRef(self);
}

/* Ends every lease, and then raises the last failure. */
static PyObject *leases_exit(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    PyObject *error[3] = {NULL};
    for (Py_ssize_t i = 0; i < PyList_Size(self); i++) {
        PyObject *item = sbpy_list_item(self, i);
        PyObject *none = !item ? NULL
                         : Py_IS_TYPE(item, sbpy_lease_type.object)
                             ? sbpy_lease_exit((struct sbpy_lease *)item, args, count)
                             : PyErr_Format(PyExc_TypeError, "an item of Leases is not a Lease");
        if (!none) {
            for (size_t part = 0; part < SB_LENGTH(error); part++)
                Py_XDECREF(error[part]);
            PyErr_Fetch(&error[0], &error[1], &error[2]);
        }
        Py_XDECREF(none);
        Py_XDECREF(item);
    }
    if (!error[0])
        Py_RETURN_NONE;
    PyErr_Restore(error[0], error[1], error[2]);
    return NULL;
}

static PyMethodDef methods[] = {
    {"__enter__", leases_enter, METH_NOARGS, NULL},
    {"__exit__", SBPY_METHOD(leases_exit), METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_doc, "A list of leases that were borrowed together. A `with` block returns them all."},
    {Py_tp_methods, methods},
    {0},
};

struct sbpy_type sbpy_leases_type = {
    .spec = {"slotbag.Leases", 0, 0, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE, type_slots},
    .base = &PyList_Type};
