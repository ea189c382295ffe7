/*
 * What Pool.messages() gives. Each pass of a loop over it ends its lease as a `with` block would.
 *
 * A generator cannot tell a `break` from an exception in the loop, and would lose the message that
 * failed. But the interpreter drops a loop's iterator as it leaves the loop, with any exception
 * still set. So each loop gets an iterator that only it refers to, and dropping that ends the
 * lease.
 */
#include "client/python/extension/binding.h"

struct messages {
    PyObject head;
    PyObject *pool;
    PyObject *queue;
    PyObject *timeout;
    PyObject *lease;  /* the latest, or NULL */
    PyObject *unread; /* the one before, if its pass ended without a look at it */
    unsigned kept_in_a_row;
    bool is_of_loop;
};

static PyObject *messages_new(PyObject *pool, PyObject *queue, PyObject *timeout, bool is_of_loop)
{
    struct messages *self = PyObject_New(struct messages, sbpy_messages_type.object);
    if (self)
        *self = (struct messages){.head = self->head,
                                  .pool = Py_NewRef(pool),
                                  .queue = Py_NewRef(queue),
                                  .timeout = Py_NewRef(timeout),
                                  .is_of_loop = is_of_loop};
    return (PyObject *)self;
}

PyObject *sbpy_pool_messages(PyObject *pool, PyObject *args, PyObject *keywords)
{
    SBPY_LOCK;
    PyObject *queue = NULL;
    PyObject *timeout = Py_None;
    struct sbpy_member *member = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|O:messages",
                                     (char *[]){"queue", "timeout", NULL}, &queue, &timeout) ||
        !sbpy_timeout_ms(timeout, &(int){0}) || !(member = sbpy_member_of(pool)))
        return NULL;
    int number = sbpy_queue(sbpy_member_use(member)->pool, queue);
    sbpy_member_drop(member);
    return number < 0 ? NULL : messages_new(pool, queue, timeout, false);
}

/* `exception` is a type, a value and a traceback, if `count` is 3. */
static bool end_latest(struct messages *self, PyObject *const *exception, Py_ssize_t count)
{
    PyObject *lease = self->lease;
    if (!lease)
        return true;
    self->lease = NULL;
    PyObject *none = sbpy_lease_exit((struct sbpy_lease *)lease, exception, count);
    Py_DECREF(lease);
    Py_XDECREF(none);
    return none != NULL;
}

/*
 * list() and executors keep leases for later, and would so empty the queue with no work done. That
 * shows only when leases that nobody has read outlive the loop's variable. One proves nothing,
 * since zip() and enumerate() keep every other.
 */
static bool end_pass(struct messages *self)
{
    struct sbpy_lease *latest = (struct sbpy_lease *)self->lease;
    bool is_unread = latest && latest->member && !latest->was_read;
    bool is_kept = is_unread && self->unread && Py_REFCNT(self->unread) > 1;
    self->kept_in_a_row = is_kept ? self->kept_in_a_row + 1 : 0;
    Py_CLEAR(self->unread);
    if (self->kept_in_a_row >= 2) {
        PyObject *none = PyObject_CallMethod(&latest->head, "put_back", NULL);
        if (none)
            PyErr_SetString(
                PyExc_RuntimeError,
                "a lease from messages() ends with its pass of the loop, but two were "
                "kept for later, and their messages are gone unread. The rest are still "
                "queued; use recv() to keep leases or to give them to an executor");
        Py_XDECREF(none);
        return false;
    }
    self->unread = is_unread ? Py_NewRef(&latest->head) : NULL;
    return end_latest(self, NULL, 0);
}

static PyObject *messages_keep(struct messages *self, PyObject *lease)
{
    SBPY_LOCK;
    if (!Py_IS_TYPE(lease, sbpy_lease_type.object))
        return PyErr_Format(PyExc_TypeError, "a message is a Lease");
    PyObject *earlier = self->lease; /* another thread's or task's, who must now end it itself */
    self->lease = Py_NewRef(lease);
    Py_XDECREF(earlier);
    return Py_NewRef(lease);
}

static PyObject *messages_iter(struct messages *self)
{
    SBPY_LOCK;
    if (self->is_of_loop)
        return Py_NewRef(&self->head);
    return end_latest(self, NULL, 0) ? messages_new(self->pool, self->queue, self->timeout, true)
                                     : NULL;
}

/* Tasks and greenlets share a thread, and one must not miss a message that another puts back. */
static PyObject *queue_of_task(const struct messages *self)
{
    return PyObject_CallFunctionObjArgs((PyObject *)sbpy_await_all_type.object, self->queue, NULL);
}

static PyObject *queue_of_caller(const struct messages *self)
{
    static struct sbpy_function in_gevent = {.module = "slotbag._waiting", .name = "in_gevent"};
    int has_gevent = sbpy_has_gevent();
    if (has_gevent <= 0)
        return has_gevent < 0 ? NULL : Py_NewRef(self->queue);
    PyObject *answer = sbpy_call(&in_gevent, "");
    PyObject *queue = answer == Py_True ? queue_of_task(self)
                      : answer          ? Py_NewRef(self->queue)
                                        : NULL;
    Py_XDECREF(answer);
    return queue;
}

static PyObject *messages_next(struct messages *self)
{
    SBPY_LOCK;
    PyObject *queue = end_pass(self) ? queue_of_caller(self) : NULL;
    PyObject *lease = queue ? sbpy_pool_receive(self->pool, queue, self->timeout) : NULL;
    Py_XDECREF(queue);
    if (!lease) {
        if (PyErr_ExceptionMatches(PyExc_EOFError))
            PyErr_Clear();
        return NULL;
    }
    PyObject *kept = messages_keep(self, lease);
    Py_DECREF(lease);
    return kept;
}

static PyObject *messages_anext(struct messages *self)
{
    SBPY_LOCK;
    static struct sbpy_function next = {.module = "slotbag._waiting", .name = "next_message"};
    PyObject *queue = end_pass(self) ? queue_of_task(self) : NULL;
    return queue ? sbpy_call(&next, "OONON", self, self->pool, queue, self->timeout,
                             sbpy_watch_generators())
                 : NULL;
}

static void messages_dealloc(struct messages *self)
{
    SBPY_LOCK;
    PyObject *exception[3] = {NULL};
    PyErr_Fetch(&exception[0], &exception[1], &exception[2]);
    if (exception[0])
        PyErr_NormalizeException(&exception[0], &exception[1], &exception[2]);
    PyObject *left_early[3] = {PyExc_GeneratorExit, Py_None, NULL};
    if (self->is_of_loop && !end_latest(self, exception[0] ? exception : left_early, 3))
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(self->lease);
    Py_XDECREF(self->unread);
    Py_DECREF(self->timeout);
    Py_DECREF(self->queue);
    Py_DECREF(self->pool);
    PyErr_Restore(exception[0], exception[1], exception[2]);
    sbpy_free(self);
}

static PyMethodDef methods[] = {
    {"_keep", SBPY_METHOD(messages_keep), METH_O, NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_doc, "A queue's messages, for `for` or `async for`."},
    {Py_tp_dealloc, messages_dealloc},
    {Py_tp_iter, messages_iter},
    {Py_tp_iternext, messages_next},
    {Py_am_aiter, messages_iter},
    {Py_am_anext, messages_anext},
    {Py_tp_methods, methods},
    {0},
};

struct sbpy_type sbpy_messages_type = {
    .spec = {"slotbag.Messages", sizeof(struct messages), 0, SBPY_FINAL, type_slots}};

static PyType_Slot await_all_slots[] = {
    {Py_tp_doc,
     "A queue's name, for a receiver whose stream ends only when nobody holds a message."},
    {0},
};

struct sbpy_type sbpy_await_all_type = {
    .spec = {"slotbag._slotbag.AwaitAll", 0, 0, Py_TPFLAGS_IMMUTABLETYPE, await_all_slots},
    .base = &PyUnicode_Type};
