/* A lease as a ticket, and back. slotbag/_handover.py makes the pickle. */
#include "client/python/extension/binding.h"

struct sbpy_handover {
    struct slotbag_ticket ticket;
    uint64_t pool_id;
    pid_t exporter; /* a forked child inherits the object, but has no say in it */
};

static PyObject *export(struct sbpy_lease *self, struct sbpy_handover *handover)
{
    struct sbpy_member *member = self->member;
    *handover = (struct sbpy_handover){.pool_id = member->pool_id, .exporter = getpid()};
    int rc = sbpy_detach_views(self);
    if (rc < 0 || (rc = slotbag_export(member->pool, &self->slot, &handover->ticket)) < 0)
        return sbpy_raise(rc);
    struct sb_call call = sb_call_about(member->pool, SB_OP_JOIN);
    self->handover = handover;
    sbpy_lease_forget(self);
    return Py_BuildValue("s(iy)Ky#On", call.request.name, (int)call.run_dir.kind, call.run_dir.path,
                         (unsigned long long)handover->pool_id, (const char *)&handover->ticket,
                         (Py_ssize_t)sizeof(handover->ticket),
                         self->format ? self->format : Py_None, (Py_ssize_t)self->slot.size);
}

/* _export() gives the pool's name and run directory, and then the arguments of import_lease(). */
PyObject *sbpy_lease_export(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    if (!self->member && !self->handover)
        return PyErr_Format(PyExc_ValueError,
                            "this lease ended before it could be pickled. Executors and queues "
                            "pickle later, in a thread, so do not let a `with` block or a loop "
                            "over messages() end a lease that you give them");
    /* The second check is for what other threads did if Python code ran. */
    if (!sbpy_lease_check(self) || !sbpy_member_keep(self->member) || !sbpy_lease_check(self))
        return NULL;
    struct sbpy_handover *handover = PyMem_Malloc(sizeof(*handover));
    PyObject *state = handover ? export(self, handover) : PyErr_NoMemory();
    if (!self->handover)
        PyMem_Free(handover);
    return state;
}

bool sbpy_lease_take_back(struct sbpy_lease *self)
{
    struct sbpy_member *member = sbpy_member_find(self->handover->pool_id);
    if (!member || self->handover->exporter != getpid() ||
        slotbag_import(member->pool, &self->handover->ticket, &self->slot) < 0)
        return false;
    self->member = sbpy_member_use(member);
    PyMem_Free(self->handover);
    self->handover = NULL;
    return true;
}

static PyObject *import(struct sbpy_member *member, const struct slotbag_ticket *ticket,
                        PyObject *format, size_t length)
{
    struct slotbag_lease slot;
    PyThreadState *thread = PyEval_SaveThread(); /* a forked child has yet to join */
    int rc = slotbag_import(member->pool, ticket, &slot);
    PyEval_RestoreThread(thread);
    if (rc < 0)
        return sbpy_raise(rc);
    slot.size = length < member->buffer_size ? length : member->buffer_size;
    struct sbpy_lease *lease = (struct sbpy_lease *)sbpy_lease_new(member, &slot);
    if (lease) {
        lease->format = format == Py_None ? NULL : Py_NewRef(format);
        lease->was_unpickled = true;
    }
    return (PyObject *)lease;
}

/* import_lease(pool_id, ticket, format, length) gives None if this process has no such pool open.
 */
PyObject *sbpy_import_lease(PyObject *Py_UNUSED(module), PyObject *args)
{
    SBPY_LOCK;
    unsigned long long pool_id = 0;
    const char *bytes = NULL;
    Py_ssize_t size = 0;
    PyObject *format = NULL;
    Py_ssize_t length = 0;
    struct slotbag_ticket ticket;
    if (!PyArg_ParseTuple(args, "Ky#On", &pool_id, &bytes, &size, &format, &length) ||
        (format != Py_None && !sbpy_text(format, "a format")))
        return NULL;
    if (size != sizeof(ticket))
        return PyErr_Format(PyExc_ValueError, "this is not a pickled lease");
    memcpy(&ticket, bytes, sizeof(ticket));
    struct sbpy_member *member = sbpy_member_find(pool_id);
    if (!member)
        Py_RETURN_NONE;
    sbpy_member_use(member);
    PyObject *lease =
        sbpy_member_keep(member) ? import(member, &ticket, format, (size_t)length) : NULL;
    sbpy_member_drop(member);
    return lease;
}
