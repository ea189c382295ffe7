/* The ways in which a Lease ends, other than by going to a queue or to another process. */
#include "client/python/extension/binding.h"

typedef int ending(struct slotbag *pool, struct slotbag_lease *lease);

void sbpy_lease_forget(struct sbpy_lease *self)
{
    struct sbpy_member *member = self->member;
    self->member = NULL;
    if (self->window)
        sbpy_window_drop(self->window);
    self->window = NULL;
    sbpy_member_drop(member);
}

/* Only a return can be put off. Whatever else ends a lease, somebody may be waiting for it. */
static int end_viewed(struct sbpy_lease *self, ending *how)
{
    bool is_return =
        how == slotbag_return || (how == sb_give_up && !sb_lease_is_message(&self->slot));
    if (is_return && sbpy_has_views(self) && !self->window->is_detached) {
        sb_linger(self->member->pool, &self->slot, self->window);
        return 0;
    }
    int rc = sbpy_detach_views(self);
    return rc < 0 ? rc : how(self->member->pool, &self->slot);
}

/* Gives the library's result. The lease goes on only if the call was wrong, or found no memory. */
static inline int end(struct sbpy_lease *self, ending *how)
{
    struct slotbag *pool = self->member->pool;
    int rc = sbpy_window_matters(self) && slotbag_check(pool, &self->slot) == 0
                 ? end_viewed(self, how)
                 : how(pool, &self->slot);
    if (rc == 0 || rc == -ESTALE)
        sbpy_lease_forget(self);
    return rc;
}

static PyObject *end_if_held(struct sbpy_lease *self, ending *how)
{
    SBPY_LOCK;
    if (self->handover && !sbpy_lease_take_back(self))
        Py_RETURN_NONE;
    return sbpy_lease_check(self) ? sbpy_none_or_raise(end(self, how)) : NULL;
}

PyObject *sbpy_lease_release(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    return end_if_held(self, slotbag_return);
}

PyObject *sbpy_lease_discard(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    return end_if_held(self, slotbag_discard);
}

static int put_back(struct slotbag *pool, struct slotbag_lease *lease)
{
    return slotbag_put_back(pool, lease, 0);
}

static int put_back_as_failed(struct slotbag *pool, struct slotbag_lease *lease)
{
    return slotbag_put_back(pool, lease, SLOTBAG_FAILED);
}

PyObject *sbpy_lease_put_back(struct sbpy_lease *self, PyObject *args, PyObject *keywords)
{
    int failed = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|p:put_back", (char *[]){"failed", NULL},
                                     &failed))
        return NULL;
    return end_if_held(self, failed ? put_back_as_failed : put_back);
}

/* _recall() ends a pickled lease that nobody will unpickle, as if it had never been taken. */
PyObject *sbpy_lease_recall(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    if (self->handover && sbpy_lease_take_back(self))
        end(self, sb_lease_is_message(&self->slot) ? put_back : slotbag_return);
    Py_RETURN_NONE;
}

PyObject *sbpy_lease_exit(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count)
{
    SBPY_LOCK;
    bool raised = count > 0 && args[0] != Py_None;
    /* Whatever left the block, a connection may be in the middle of a reply. */
    bool failed =
        raised && self->member &&
        (self->member->traits->has_connections ||
         sbpy_is_failure(self, args[0], count > 1 ? args[1] : Py_None, count > 2 ? args[2] : NULL));
    if (!self->member)
        Py_RETURN_NONE;
    /* A revocation raises an exception, unless that would hide another. */
    bool report = !raised && sb_check_lease(self->member->pool, &self->slot) == 0;
    int rc = end(self, failed ? sb_give_up : slotbag_return);
    return sbpy_none_or_raise(report ? rc : 0);
}

/* Nobody knows what the holder of a dropped lease was in the middle of. */
static void end_dropped(struct sbpy_lease *self)
{
    char name[SB_NAME_SIZE];
    memcpy(name, self->member->name, sizeof(name));
    if (end(self, sb_give_up) < 0)
        return;
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyErr_WarnFormat(PyExc_ResourceWarning, 1, "unreleased lease of slot %u of pool '%s'",
                         self->slot.index, name) < 0)
        PyErr_WriteUnraisable(NULL);
    PyErr_Restore(type, value, traceback);
}

void sbpy_lease_dealloc(struct sbpy_lease *self)
{
    SBPY_LOCK;
    /* A worker's function need not release its argument, nor its caller the result. */
    if (self->member && self->was_unpickled)
        end(self, slotbag_return);
    else if (self->member)
        end_dropped(self);
    if (self->member)
        sbpy_lease_forget(self);
    Py_XDECREF(self->format);
    Py_XDECREF(self->generators);
    PyMem_Free(self->handover);
    sbpy_free(self);
}
