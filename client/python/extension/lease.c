/* slotbag.Lease. The ways in which one ends are in lease_end.c. */
#include "client/python/extension/binding.h"

PyObject *sbpy_lease_new(struct sbpy_member *member, struct slotbag_lease *slot)
{
    struct sbpy_lease *self = PyObject_New(struct sbpy_lease, sbpy_lease_type.object);
    if (!self) {
        slotbag_return(member->pool, slot);
        return NULL;
    }
    self->member = sbpy_member_use(member);
    self->slot = *slot;
    self->window = NULL;
    return &self->head;
}

struct slotbag_lease *sbpy_slots_new(size_t n)
{
    /* The library refuses more than any pool has, and says so better than a MemoryError. */
    struct slotbag_lease *slots = PyMem_Calloc(n <= SB_MAX_SLOTS ? n : 1, sizeof(*slots));
    if (!slots)
        PyErr_NoMemory();
    return slots;
}

bool sbpy_lease_check(const struct sbpy_lease *self)
{
    if (!self->member)
        PyErr_SetString(PyExc_ValueError, "this lease has ended");
    else if (sb_check_lease(self->member->pool, &self->slot) < 0) /* as in a forked child */
        sbpy_raise(-ESTALE);
    else
        return true;
    return false;
}

static PyObject *lease_send(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords)
{
    static const struct sbpy_signature signature = {"send", 1, {"queue", "length"}};
    PyObject *values[2] = {NULL};
    size_t length = self->slot.size;
    if (!sbpy_parse(&signature, args, count, keywords, values) ||
        (values[1] && values[1] != Py_None && !sbpy_size(values[1], "length", &length)) ||
        !sbpy_lease_check(self))
        return NULL;
    int queue = sbpy_queue(self->member->pool, values[0]);
    if (queue < 0)
        return NULL;
    int rc = sbpy_detach_views(self);
    if (rc == 0)
        rc = slotbag_send(self->member->pool, &self->slot, queue, length);
    PyObject *result = sbpy_none_or_raise(rc);
    if (rc == 0 || rc == -ESTALE)
        sbpy_lease_forget(self);
    return result;
}

static PyObject *lease_enter(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    return sbpy_lease_check(self) ? Py_NewRef(&self->head) : NULL;
}

static PyObject *lease_fileno(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    if (!sbpy_lease_check(self))
        return NULL;
    if (!self->member->traits->has_connections)
        return PyErr_Format(PyExc_ValueError, "this slot is not a connection");
    return PyLong_FromLong(self->slot.fd);
}

static PyObject *lease_bytes(struct sbpy_lease *self, void *whole)
{
    if (!sbpy_lease_check(self))
        return NULL;
    if (!self->member->traits->has_buffers)
        Py_RETURN_NONE;
    return sbpy_view_new(self, whole ? self->member->buffer_size : self->slot.size);
}

static PyObject *lease_value(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    if (!sbpy_lease_check(self))
        return NULL;
    if (!self->member->traits->has_values)
        Py_RETURN_NONE;
    return PyUnicode_DecodeFSDefault(self->slot.value);
}

static PyObject *lease_index(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLong(self->slot.index);
}

static PyObject *lease_serial(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLong(self->slot.serial);
}

static PyObject *lease_flag(struct sbpy_lease *self, void *flag)
{
    return PyBool_FromLong((self->slot.flags & (uintptr_t)flag) != 0);
}

static PyObject *lease_repr(struct sbpy_lease *self)
{
    if (!self->member)
        return PyUnicode_FromFormat("<slotbag.Lease of slot %u, ended>", self->slot.index);
    return PyUnicode_FromFormat("<slotbag.Lease of slot %u of '%s'>", self->slot.index,
                                self->member->name);
}

static PyMethodDef methods[] = {
    {"release", SBPY_METHOD(sbpy_lease_release), METH_NOARGS,
     "release($self, /)\n--\n\nReturn the slot. A message is finished with."},
    {"discard", SBPY_METHOD(sbpy_lease_discard), METH_NOARGS,
     "discard($self, /)\n--\n\nAs release(), for a broken slot: its next holder gets a new one."},
    {"send", SBPY_METHOD(lease_send), METH_FASTCALL | METH_KEYWORDS,
     "send($self, /, queue, length=None)\n--\n\n"
     "End the lease by moving `length` bytes, or all of `data`, to a queue. Never waits."},
    {"put_back", SBPY_METHOD(sbpy_lease_put_back), METH_VARARGS | METH_KEYWORDS,
     "put_back($self, /, failed=False)\n--\n\n"
     "End the lease by moving its message back to the head of its queue.\n"
     "With `failed`, this counts against the pool's `redeliver`."},
    {"fileno", SBPY_METHOD(lease_fileno), METH_NOARGS,
     "fileno($self, /)\n--\n\nA connection's descriptor, which is the pool's to close."},
    {"_postgres_options", SBPY_METHOD(sbpy_postgres_options), METH_VARARGS, NULL},
    {"_postgres_reset", SBPY_METHOD(sbpy_postgres_reset), METH_NOARGS, NULL},
    {"_read", SBPY_METHOD(sbpy_lease_read), METH_FASTCALL, NULL},
    {"_write", SBPY_METHOD(sbpy_lease_write), METH_FASTCALL, NULL},
    {"__enter__", SBPY_METHOD(lease_enter), METH_NOARGS, NULL},
    {"__exit__", SBPY_METHOD(sbpy_lease_exit), METH_FASTCALL, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"data", (getter)lease_bytes, NULL,
     "A writable view of the buffer; after recv(), of the bytes that were sent.", NULL},
    {"buffer", (getter)lease_bytes, NULL,
     "A writable view of the whole buffer, whatever length was sent.", (void *)1},
    {"value", (getter)lease_value, NULL, "A token's value, else None.", NULL},
    {"index", (getter)lease_index, NULL, "Which slot, from 0.", NULL},
    {"serial", (getter)lease_serial, NULL,
     "A number that changes when the slot has a new connection; 0 for other kinds.", NULL},
    {"same_holder", (getter)lease_flag, NULL,
     "Whether the connection's last lease was this Pool's, in this process.",
     (void *)SLOTBAG_SAME_HOLDER},
    {"fresh", (getter)lease_flag, NULL, "Whether this is the slot's first use.",
     (void *)SLOTBAG_FRESH},
    {"owner_died", (getter)lease_flag, NULL, "Whether the last holder died with the slot.",
     (void *)SLOTBAG_OWNER_DIED},
    {"redelivered", (getter)lease_flag, NULL,
     "Whether an earlier receiver died or failed with this message.", (void *)SLOTBAG_REDELIVERED},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_doc, "One borrow of one slot. A `with` block returns it."},
    {Py_tp_dealloc, sbpy_lease_dealloc},
    {Py_tp_repr, lease_repr},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

struct sbpy_type sbpy_lease_type = {
    .spec = {"slotbag.Lease", sizeof(struct sbpy_lease), 0, SBPY_FINAL, type_slots}};
