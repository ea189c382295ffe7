/* slotbag.Lease. The ways in which one ends are in lease_end.c. */
#include "client/python/extension/binding.h"

PyObject *sbpy_lease_new(struct sbpy_member *member, struct slotbag_lease *slot)
{
    struct sbpy_lease *self = PyObject_New(struct sbpy_lease, sbpy_lease_type.object);
    if (!self) {
        slotbag_return(member->pool, slot);
        return NULL;
    }
    sbpy_disown(&self->head);
    self->member = sbpy_member_use(member);
    self->slot = *slot;
    self->window = NULL;
    self->format = self->generators = NULL;
    self->was_unpickled = self->was_read = false;
    self->handover = NULL;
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

void sbpy_lease_raise_not_held(const struct sbpy_lease *self)
{
    if (self->member)
        sbpy_raise(-ESTALE); /* as in a forked child */
    else if (self->handover)
        PyErr_SetString(PyExc_ValueError, "this lease was handed over when it was pickled");
    else
        PyErr_SetString(PyExc_ValueError,
                        "this lease has ended: it was released or sent, or its `with` block or its "
                        "pass of a loop over messages() is over");
}

size_t sbpy_lease_queues(const struct sbpy_lease *self, PyObject *names, int queues[SB_MAX_QUEUES])
{
    if (!self->member) {
        sbpy_lease_raise_not_held(self);
        return 0;
    }
    struct sbpy_member *member = sbpy_member_use(self->member);
    size_t count = sbpy_queues(member->pool, names, queues);
    sbpy_member_drop(member);
    return count;
}

bool sbpy_lease_message(struct sbpy_lease *self, struct slotbag_message *message)
{
    *message = (struct slotbag_message){.size = sizeof(*message)};
    if (!sbpy_lease_check(self))
        return false;
    self->was_read = true;
    int rc = sb_lease_is_message(&self->slot)
                 ? slotbag_message_of(self->member->pool, &self->slot, message)
                 : 0;
    if (rc < 0) {
        sbpy_raise(rc);
        return false;
    }
    message->length = self->slot.size;
    return !self->format || (message->format = sbpy_text(self->format, "a format"));
}

static PyObject *lease_enter(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    return sbpy_lease_check(self) ? sbpy_lease_watched(Py_NewRef(&self->head)) : NULL;
}

static PyObject *lease_fileno(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    if (!sbpy_lease_check(self))
        return NULL;
    if (!self->member->traits->has_connections)
        return PyErr_Format(PyExc_ValueError, "this slot is not a connection");
    return PyLong_FromLong(self->slot.fd);
}

static PyObject *lease_bytes(struct sbpy_lease *self, void *whole)
{
    SBPY_LOCK;
    if (!sbpy_lease_check(self))
        return NULL;
    if (!self->member->traits->has_buffers)
        Py_RETURN_NONE;
    self->was_read = true;
    return sbpy_view_new(self, whole ? self->member->buffer_size : self->slot.size);
}

static PyObject *lease_header(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    struct slotbag_message message;
    return sbpy_lease_message(self, &message)
               ? PyBytes_FromStringAndSize(message.header, (Py_ssize_t)message.header_size)
               : NULL;
}

static PyObject *lease_array(PyObject *self, PyObject *args, PyObject *keywords)
{
    SBPY_LOCK;
    static struct sbpy_function array = {.module = "slotbag._arrays", .name = "array"};
    PyObject *shape = Py_None;
    PyObject *dtype = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|OO:array",
                                     (char *[]){"shape", "dtype", NULL}, &shape, &dtype))
        return NULL;
    return sbpy_call(&array, "OOO", self, shape, dtype);
}

static PyObject *lease_as_array(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args),
                                PyObject *Py_UNUSED(keywords))
{
    return PyErr_Format(PyExc_TypeError, "a lease is not an array; call its array()");
}

/* _layout() gives the format as bytes or None, the length of `data`, and the buffer's size. */
static PyObject *lease_layout(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    struct slotbag_message message;
    if (!sbpy_lease_message(self, &message))
        return NULL;
    return Py_BuildValue("ynn", message.format, (Py_ssize_t)message.length,
                         (Py_ssize_t)self->member->buffer_size);
}

/* _describe(format, length) changes the first two. */
static PyObject *lease_describe(struct sbpy_lease *self, PyObject *args)
{
    SBPY_LOCK;
    PyObject *format = NULL;
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "Un", &format, &length) || !sbpy_text(format, "a format") ||
        !sbpy_lease_check(self))
        return NULL;
    if ((size_t)length > self->member->buffer_size)
        return PyErr_Format(PyExc_ValueError, "the length is more than the buffer has");
    PyObject *earlier = self->format;
    self->format = Py_NewRef(format);
    self->slot.size = (size_t)length;
    Py_XDECREF(earlier);
    Py_RETURN_NONE;
}

static PyObject *lease_reduce(PyObject *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    static struct sbpy_function hand_over = {.module = "slotbag._handover", .name = "hand_over"};
    return sbpy_call(&hand_over, "O", self);
}

/* The copy module would otherwise pickle it, and so end the original. */
static PyObject *lease_copy(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args))
{
    return PyErr_Format(PyExc_TypeError, "a lease has one holder, so it cannot be copied");
}

static PyObject *lease_value(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    if (!sbpy_lease_check(self))
        return NULL;
    if (!self->member->traits->has_values)
        Py_RETURN_NONE;
    return PyUnicode_DecodeFSDefault(self->slot.value);
}

static PyObject *lease_index(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    return PyLong_FromUnsignedLong(self->slot.index);
}

static PyObject *lease_serial(struct sbpy_lease *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    return PyLong_FromUnsignedLong(self->slot.serial);
}

static PyObject *lease_flag(struct sbpy_lease *self, void *flag)
{
    SBPY_LOCK;
    return PyBool_FromLong((self->slot.flags & (uintptr_t)flag) != 0);
}

static PyObject *lease_repr(struct sbpy_lease *self)
{
    SBPY_LOCK;
    if (!self->member)
        return PyUnicode_FromFormat("<slotbag.Lease of slot %u, %s>", self->slot.index,
                                    self->handover ? "handed over" : "ended");
    return PyUnicode_FromFormat("<slotbag.Lease of slot %u of '%s'>", self->slot.index,
                                self->member->name);
}

static PyMethodDef methods[] = {
    {"release", SBPY_METHOD(sbpy_lease_release), METH_NOARGS,
     "release($self, /)\n--\n\nReturn the slot. A message is finished with."},
    {"discard", SBPY_METHOD(sbpy_lease_discard), METH_NOARGS,
     "discard($self, /)\n--\n\nAs release(), for a broken slot: its next holder gets a new one."},
    {"send", SBPY_METHOD(sbpy_lease_send), METH_FASTCALL | METH_KEYWORDS,
     "send($self, /, queue, length=None, *, header=None, timeout=None)\n--\n\n"
     "End the lease by moving `length` bytes, or all of `data`, to a queue or a list of queues.\n"
     "It waits only for room in a queue with a max_depth. After a failure the lease goes on."},
    {"_request_room", SBPY_METHOD(sbpy_lease_request_room), METH_O, NULL},
    {"send_async", SBPY_METHOD(sbpy_lease_send_async), METH_VARARGS | METH_KEYWORDS,
     "send_async($self, /, queue, length=None, *, header=None, timeout=None)\n--\n\n"
     "As send(), without blocking the event loop."},
    {"array", SBPY_METHOD(lease_array), METH_VARARGS | METH_KEYWORDS,
     "array($self, /, shape=None, dtype=None)\n--\n\n"
     "The buffer as a numpy array. Its shape and dtype travel with the lease from then on."},
    {"put_back", SBPY_METHOD(sbpy_lease_put_back), METH_VARARGS | METH_KEYWORDS,
     "put_back($self, /, failed=False)\n--\n\n"
     "End the lease by moving its message back to the head of its queue.\n"
     "With `failed`, this counts against the pool's `redeliver`."},
    {"fileno", SBPY_METHOD(lease_fileno), METH_NOARGS,
     "fileno($self, /)\n--\n\nA connection's descriptor, which is the pool's to close."},
    {"_came_through", SBPY_METHOD(sbpy_lease_came_through), METH_O, NULL},
    {"_layout", SBPY_METHOD(lease_layout), METH_NOARGS, NULL},
    {"_describe", SBPY_METHOD(lease_describe), METH_VARARGS, NULL},
    {"_export", SBPY_METHOD(sbpy_lease_export), METH_NOARGS, NULL},
    {"_recall", SBPY_METHOD(sbpy_lease_recall), METH_NOARGS, NULL},
    {"__array__", SBPY_METHOD(lease_as_array), METH_VARARGS | METH_KEYWORDS, NULL},
    {"__reduce__", lease_reduce, METH_NOARGS, NULL},
    {"__copy__", lease_copy, METH_VARARGS, NULL},
    {"__deepcopy__", lease_copy, METH_VARARGS, NULL},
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
     "A view of the buffer: of the bytes that were received, or that array() has described.", NULL},
    {"buffer", (getter)lease_bytes, NULL, "A view of the whole buffer, whatever length was sent.",
     (void *)1},
    {"header", (getter)lease_header, NULL, "The bytes that were sent beside the message.", NULL},
    {"read_only", (getter)lease_flag, NULL,
     "Whether the buffer was sent to several queues, so that nobody may write to it.",
     (void *)SLOTBAG_READ_ONLY},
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
