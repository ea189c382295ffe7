/*
 * A slotbag_request, for the one coroutine or greenlet that waits for it. The leases stay here
 * until take(), so that its Python code need never have them in a variable (see _waiting.py).
 */
#include "client/python/extension/binding.h"

struct pollable {
    PyObject head;
    struct sbpy_member *member;
    struct slotbag_request *request; /* NULL once closed */
    size_t n;
    PyObject *leases; /* between finish() and take() */
};

PyObject *sbpy_request_new(struct sbpy_member *member, size_t n, int queue)
{
    struct pollable *self = PyObject_New(struct pollable, sbpy_request_type.object);
    if (!self)
        return NULL;
    *self = (struct pollable){.head = self->head, .n = n};
    PyThreadState *thread = PyEval_SaveThread();
    int rc = queue < 0 ? slotbag_request_borrow(member->pool, n, &self->request)
                       : slotbag_request_recv(member->pool, queue, &self->request);
    PyEval_RestoreThread(thread);
    if (rc < 0) {
        Py_DECREF(self);
        return sbpy_raise(rc);
    }
    self->member = sbpy_member_use(member);
    return &self->head;
}

static PyObject *request_fileno(struct pollable *self, PyObject *Py_UNUSED(none))
{
    int fd = slotbag_request_fd(self->request);
    return fd < 0 ? sbpy_raise(fd) : PyLong_FromLong(fd);
}

/* False while the request must wait. */
static PyObject *request_finish(struct pollable *self, PyObject *Py_UNUSED(none))
{
    struct slotbag_lease *slots = sbpy_slots_new(self->n);
    if (!slots)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = slotbag_request_finish(self->request, slots);
    PyEval_RestoreThread(thread);
    if (rc == 0)
        self->leases = sbpy_lease_list(self->member, slots, self->n);
    PyMem_Free(slots);
    if (rc == -EAGAIN)
        Py_RETURN_FALSE;
    return rc < 0 ? sbpy_raise(rc) : self->leases ? Py_NewRef(Py_True) : NULL;
}

static PyObject *request_take(struct pollable *self, PyObject *Py_UNUSED(none))
{
    PyObject *leases = self->leases;
    self->leases = NULL;
    return leases ? leases : PyErr_Format(PyExc_ValueError, "the request has not finished");
}

static PyObject *request_enter(PyObject *self, PyObject *Py_UNUSED(none))
{
    return Py_NewRef(self);
}

static PyObject *request_close(struct pollable *self, PyObject *Py_UNUSED(exception))
{
    Py_CLEAR(self->leases);
    if (self->request) {
        slotbag_request_close(self->request);
        self->request = NULL;
        sbpy_member_drop(self->member);
    }
    Py_RETURN_NONE;
}

static void request_dealloc(struct pollable *self)
{
    Py_DECREF(request_close(self, NULL));
    sbpy_free(self);
}

static PyMethodDef methods[] = {
    {"fileno", SBPY_METHOD(request_fileno), METH_NOARGS, NULL},
    {"finish", SBPY_METHOD(request_finish), METH_NOARGS, NULL},
    {"take", SBPY_METHOD(request_take), METH_NOARGS, NULL},
    {"__enter__", request_enter, METH_NOARGS, NULL},
    {"__exit__", SBPY_METHOD(request_close), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_dealloc, request_dealloc},
    {Py_tp_methods, methods},
    {0},
};

struct sbpy_type sbpy_request_type = {
    .spec = {"slotbag._slotbag.Request", sizeof(struct pollable), 0, SBPY_FINAL, type_slots}};
