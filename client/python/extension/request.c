/* A slotbag_request, for the one coroutine that awaits it. */
#include "client/python/extension/binding.h"

struct pollable {
    PyObject head;
    struct sbpy_member *member;
    struct slotbag_request *request; /* NULL once closed */
    size_t n;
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

/* A list of leases, which is empty while the request must wait. */
static PyObject *request_finish(struct pollable *self, PyObject *Py_UNUSED(none))
{
    struct slotbag_lease *slots = sbpy_slots_new(self->n);
    if (!slots)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = slotbag_request_finish(self->request, slots);
    PyEval_RestoreThread(thread);
    PyObject *leases = rc == 0         ? sbpy_lease_list(self->member, slots, self->n)
                       : rc == -EAGAIN ? PyList_New(0)
                                       : sbpy_raise(rc);
    PyMem_Free(slots);
    return leases;
}

static PyObject *request_close(struct pollable *self, PyObject *Py_UNUSED(none))
{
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
    {"close", SBPY_METHOD(request_close), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_dealloc, request_dealloc},
    {Py_tp_methods, methods},
    {0},
};

struct sbpy_type sbpy_request_type = {
    .spec = {"slotbag._slotbag.Request", sizeof(struct pollable), 0, SBPY_FINAL, type_slots}};
