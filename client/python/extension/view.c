/*
 * What a memoryview of a lease is a view of. No view may see another holder's bytes.
 *
 * The tempting design has the lease export its buffer and count the exports. But
 * numpy.ndarray(buffer=...) releases its export at once, and keeps only the pointer and the
 * exporter. So each view has an exporter of its own, and the lease counts those that are alive.
 *
 * A forked child inherits the views but not the leases, so there they become private copies, as
 * the rest of its memory is. The parent makes the copies, while the bytes are still its own.
 */
#include "client/python/extension/binding.h"

#include <sys/queue.h>

struct view {
    PyObject head;
    struct sbpy_lease *lease;
    size_t length;
    void *copy; /* during a fork */
    LIST_ENTRY(view) link;
};

static LIST_HEAD(, view) views;

PyObject *sbpy_view_new(struct sbpy_lease *lease, size_t length)
{
    struct view *self = PyObject_New(struct view, sbpy_view_type.object);
    if (!self)
        return NULL;
    self->lease = (struct sbpy_lease *)Py_NewRef(&lease->head);
    self->length = length;
    self->copy = NULL;
    LIST_INSERT_HEAD(&views, self, link);
    lease->views++;
    PyObject *memoryview = PyMemoryView_FromObject(&self->head);
    Py_DECREF(self);
    return memoryview;
}

static int view_getbuffer(struct view *self, Py_buffer *buffer, int flags)
{
    return PyBuffer_FillInfo(buffer, &self->head, self->lease->slot.data, (Py_ssize_t)self->length,
                             false, flags);
}

static void view_dealloc(struct view *self)
{
    LIST_REMOVE(self, link);
    free(self->copy);
    if (--self->lease->views == 0 && self->lease->pending_end)
        sbpy_lease_end(self->lease, self->lease->pending_end);
    Py_DECREF(self->lease);
    sbpy_free(self);
}

PyObject *sbpy_before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    struct view *view = NULL;
    LIST_FOREACH (view, &views, link)
        if (!view->copy && sb_check_lease(view->lease->member->pool, &view->lease->slot) == 0 &&
            (view->copy = malloc(view->length)))
            memcpy(view->copy, view->lease->slot.data, view->length);
    Py_RETURN_NONE;
}

PyObject *sbpy_after_fork_in_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    struct view *view = NULL;
    LIST_FOREACH (view, &views, link) {
        free(view->copy);
        view->copy = NULL;
    }
    Py_RETURN_NONE;
}

PyObject *sbpy_after_fork_in_child(PyObject *module, PyObject *none)
{
    struct view *view = NULL;
    LIST_FOREACH (view, &views, link) {
        if (!sb_make_buffer_private(view->lease->member->pool, view->lease->slot.data))
            return PyErr_SetFromErrno(PyExc_OSError);
        if (view->copy)
            memcpy(view->lease->slot.data, view->copy, view->length);
    }
    return sbpy_after_fork_in_parent(module, none);
}

static PyType_Slot type_slots[] = {
    {Py_tp_dealloc, view_dealloc},
    {Py_bf_getbuffer, view_getbuffer},
    {0},
};

struct sbpy_type sbpy_view_type = {
    .spec = {"slotbag._slotbag.View", sizeof(struct view), 0, SBPY_FINAL, type_slots}};
