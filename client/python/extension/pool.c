/* The base of slotbag.Pool: opening, and the calls that wait. */
#include "client/python/extension/binding.h"

#include "client/python/extension/picks.h"

struct pool {
    PyObject head;
    struct sbpy_member *member; /* NULL when closed */
};

static PyObject *pool_close(struct pool *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    struct sbpy_member *member = self->member;
    self->member = NULL;
    if (member)
        sbpy_member_lose_pool(member, true);
    Py_RETURN_NONE;
}

static void pool_dealloc(struct pool *self)
{
    SBPY_LOCK;
    if (self->member)
        sbpy_member_lose_pool(self->member, false);
    sbpy_free(self);
}

struct sbpy_member *sbpy_member_of(PyObject *pool)
{
    SBPY_ASSERT_LOCKED;
    struct sbpy_member *member = ((struct pool *)pool)->member;
    if (!member)
        PyErr_SetString(PyExc_ValueError, "the pool is closed");
    return member;
}

static bool copy_text(char *to, size_t size, const char *text, const char *what)
{
    if ((size_t)snprintf(to, size, "%s", text) < size)
        return true;
    PyErr_Format(PyExc_ValueError, "%s is longer than %zu bytes", what, size - 1);
    return false;
}

/* Takes the run directory, so that an unpickled Pool is the same whatever SLOTBAG_DIR says. */
static PyObject *pool_open(struct pool *self, PyObject *args)
{
    SBPY_LOCK;
    const char *name = NULL;
    const char *label = NULL;
    const char *path = NULL;
    int kind = 0;
    int nonblocking = 0;
    unsigned long long pool_id = 0; /* if given, a later pool of the name will not do */
    struct sb_call call = {.request = {.protocol = SB_PROTOCOL, .op = SB_OP_JOIN}};
    if (!PyArg_ParseTuple(args, "ss(iy)p|K:Pool", &name, &label, &kind, &path, &nonblocking,
                          &pool_id) ||
        !copy_text(call.request.name, sizeof(call.request.name), name, "the name") ||
        !copy_text(call.request.label, sizeof(call.request.label), label, "the label") ||
        !copy_text(call.run_dir.path, sizeof(call.run_dir.path), path, "the directory"))
        return NULL;
    call.request.pool_id = pool_id;
    call.run_dir.kind = (enum sb_run_dir_kind)kind;
    struct sbpy_member *member = sbpy_member_open(&call, nonblocking ? SLOTBAG_NONBLOCKING : 0);
    if (!member)
        return NULL;
    PyObject *none = pool_close(self, NULL);
    self->member = sbpy_member_use(member);
    member->has_pool = true;
    return none;
}

/* What a call asks for. It uses the member, since another thread may close the pool meanwhile. */
struct call {
    struct sbpy_member *member;
    size_t n;
    int queue;            /* -1 to borrow */
    PyObject *queue_name; /* or None, or the tuple of a borrow's picks */
    const char **values;  /* of those picks, or NULL */
    int timeout_ms;
};

/* Any argument may be NULL. Converting them can run Python code, so the pool is read afterwards. */
static bool begin(struct call *call, struct pool *self, PyObject *n, PyObject *queue,
                  PyObject *timeout)
{
    *call = (struct call){.n = 1, .queue = -1, .queue_name = queue ? queue : Py_None};
    if (!sbpy_timeout_ms(timeout, &call->timeout_ms) || (n && !sbpy_size(n, "n", &call->n)))
        return false;
    if (!sbpy_member_of(&self->head))
        return false;
    call->member = sbpy_member_use(self->member);
    if (!queue || (call->queue = sbpy_queue(call->member->pool, queue)) >= 0)
        return true;
    sbpy_member_drop(call->member);
    return false;
}

static int call_library(const struct call *call, int timeout_ms, struct slotbag_lease slots[],
                        const struct sb_interrupt *interrupt)
{
    struct slotbag *pool = call->member->pool;
    if (call->queue >= 0)
        return sb_recv(pool, call->queue, timeout_ms, slots, interrupt);
    if (call->values)
        return sb_borrow_values(pool, call->values, call->n, timeout_ms, slots, interrupt);
    if (call->n == 1 && !interrupt)
        return slotbag_borrow(pool, timeout_ms, slots);
    return sb_borrow_many(pool, call->n, timeout_ms, slots, interrupt);
}

/*
 * Giving up the GIL costs more than a borrow does, and a whole switch interval if another thread
 * is busy. So it is kept for a call that will probably neither wait nor ask the daemon.
 */
static int try_at_once(const struct call *call, struct slotbag_lease slots[])
{
    bool likely = sb_may_succeed_at_once(call->member->pool, call->queue, call->member->last_slot);
    return likely ? call_library(call, 0, slots, NULL) : -EAGAIN;
}

static int wait_without_gil(const struct call *call, struct slotbag_lease slots[])
{
    struct sbpy_sleeper sleeper;
    sbpy_sleep_begin(&sleeper, call->member);
    sb_lingering_make_room(call->member->pool, call->queue < 0 ? call->n : 0);
    int rc = call_library(call, call->timeout_ms, slots, &sleeper.interrupt);
    sbpy_sleep_end(&sleeper);
    return rc;
}

/* False if this thread may simply sleep. Otherwise gives a list of leases, or NULL. */
static bool wait_under_gevent(struct pool *self, const struct call *call, PyObject **leases)
{
    int has_gevent = call->timeout_ms == 0 ? 0 : sbpy_has_gevent();
    if (has_gevent <= 0)
        return has_gevent < 0;
    SBPY_UNLOCK;
    *leases = PyObject_CallMethod(&self->head, "_wait_under_gevent", "nOi", (Py_ssize_t)call->n,
                                  call->queue_name, call->timeout_ms);
    if (*leases != Py_None)
        return true;
    Py_CLEAR(*leases);
    return false;
}

/* Gives a Leases if `as_list`, and otherwise one Lease. Ends the call. */
static inline PyObject *acquire(struct pool *self, const struct call *call,
                                struct slotbag_lease slots[], bool as_list)
{
    PyObject *result = NULL;
    int rc = try_at_once(call, slots);
    if (rc == -EAGAIN && wait_under_gevent(self, call, &result)) {
        PyObject *leases = as_list ? NULL : result;
        if (leases)
            result = PySequence_GetItem(leases, 0);
        Py_XDECREF(leases);
    } else if (rc == 0 || (rc == -EAGAIN && (rc = wait_without_gil(call, slots)) == 0)) {
        call->member->last_slot = slots[0].index;
        result = as_list ? sbpy_lease_list(call->member, slots, call->n)
                         : sbpy_lease_new(call->member, slots);
    } else if (!PyErr_Occurred()) {
        sbpy_raise_receive(rc);
    }
    sbpy_member_drop(call->member);
    return result;
}

static PyObject *acquire_one(struct pool *self, PyObject *queue, PyObject *timeout)
{
    struct call call;
    struct slotbag_lease slot;
    return begin(&call, self, NULL, queue, timeout) ? acquire(self, &call, &slot, false) : NULL;
}

PyObject *sbpy_pool_receive(PyObject *pool, PyObject *queue, PyObject *timeout)
{
    return sbpy_lease_watched(acquire_one((struct pool *)pool, queue, timeout));
}

static PyObject *acquire_several(struct pool *self, const struct call *call, bool as_list)
{
    struct slotbag_lease *slots = sbpy_slots_new(call->n);
    if (!slots) {
        sbpy_member_drop(call->member);
        return NULL;
    }
    PyObject *leases = acquire(self, call, slots, as_list);
    PyMem_Free(slots);
    return leases;
}

static PyObject *acquire_list(struct pool *self, PyObject *n, PyObject *queue, PyObject *timeout)
{
    struct call call;
    return begin(&call, self, n, queue, timeout) ? acquire_several(self, &call, true) : NULL;
}

/* Gives one Lease if `n` is NULL. */
static PyObject *acquire_picked(struct pool *self, PyObject *n, PyObject *pick, PyObject *timeout)
{
    PyObject *picks = sbpy_picks(pick);
    const char **values = picks ? sbpy_pick_values(picks) : NULL;
    PyObject *result = NULL;
    struct call call;
    if (values && begin(&call, self, n, NULL, timeout)) {
        call.queue_name = picks;
        call.values = values;
        result = acquire_several(self, &call, n != NULL);
    }
    PyMem_Free(values);
    Py_XDECREF(picks);
    return result;
}

static PyObject *pool_borrow(struct pool *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords)
{
    SBPY_LOCK;
    static const struct sbpy_signature signature = {"borrow", 0, {"timeout", "pick"}, 1};
    PyObject *values[2] = {NULL};
    if (!sbpy_parse(&signature, args, count, keywords, values))
        return NULL;
    return values[1] && values[1] != Py_None ? acquire_picked(self, NULL, values[1], values[0])
                                             : acquire_one(self, NULL, values[0]);
}

static PyObject *pool_recv(struct pool *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    SBPY_LOCK;
    static const struct sbpy_signature signature = {"recv", 1, {"queue", "timeout"}, 0};
    PyObject *values[2] = {NULL};
    if (!sbpy_parse(&signature, args, count, keywords, values))
        return NULL;
    return sbpy_pool_receive(&self->head, values[0], values[1]);
}

static PyObject *pool_borrow_many(struct pool *self, PyObject *const *args, Py_ssize_t count,
                                  PyObject *keywords)
{
    SBPY_LOCK;
    static const struct sbpy_signature signature = {"borrow_many", 1, {"n", "timeout", "pick"}, 1};
    PyObject *values[3] = {NULL};
    if (!sbpy_parse(&signature, args, count, keywords, values))
        return NULL;
    return values[2] && values[2] != Py_None ? acquire_picked(self, values[0], values[2], values[1])
                                             : acquire_list(self, values[0], NULL, values[1]);
}

/* _take(n, queue, timeout): a receive, or a borrow if the queue is None or a tuple of picks. */
static PyObject *pool_take(struct pool *self, PyObject *args)
{
    SBPY_LOCK;
    PyObject *n = NULL;
    PyObject *queue = NULL;
    PyObject *timeout = NULL;
    if (!PyArg_ParseTuple(args, "OOO", &n, &queue, &timeout))
        return NULL;
    if (PyTuple_Check(queue))
        return acquire_picked(self, n, queue, timeout);
    return acquire_list(self, n, queue == Py_None ? NULL : queue, timeout);
}

/* _request(n, queue): likewise. */
static PyObject *pool_request(struct pool *self, PyObject *args)
{
    SBPY_LOCK;
    PyObject *n = NULL;
    PyObject *queue = NULL;
    struct call call;
    if (!PyArg_ParseTuple(args, "OO", &n, &queue) ||
        !begin(&call, self, n, queue == Py_None || PyTuple_Check(queue) ? NULL : queue, NULL))
        return NULL;
    const char **values = PyTuple_Check(queue) ? sbpy_pick_values(queue) : NULL;
    PyObject *request = values ? sbpy_request_values_new(call.member, call.n, values)
                        : PyTuple_Check(queue) ? NULL
                                               : sbpy_request_new(call.member, call.n, call.queue);
    PyMem_Free(values);
    sbpy_member_drop(call.member);
    return request;
}

/* Gives the library's result, or -1. */
static int with_queue(PyObject *self, PyObject *args, PyObject *keywords, const char *format,
                      int (*action)(struct slotbag *, int))
{
    SBPY_LOCK;
    PyObject *name = NULL;
    struct call call;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, format, (char *[]){"queue", NULL}, &name) ||
        !begin(&call, (struct pool *)self, NULL, name, NULL))
        return -1;
    /* Only a purge can take long: it may wipe buffers, or have to join the pool. */
    PyThreadState *thread = action == slotbag_purge ? PyEval_SaveThread() : NULL;
    int rc = action(call.member->pool, call.queue);
    if (thread)
        PyEval_RestoreThread(thread);
    if (rc < 0)
        sbpy_raise(rc);
    sbpy_member_drop(call.member);
    return rc < 0 ? -1 : rc;
}

static PyObject *with_queues(PyObject *self, PyObject *args, PyObject *keywords, const char *format,
                             int (*action)(struct slotbag *, int))
{
    SBPY_LOCK;
    PyObject *names = NULL;
    struct sbpy_member *member = NULL;
    int queues[SB_MAX_QUEUES];
    if (!PyArg_ParseTupleAndKeywords(args, keywords, format, (char *[]){"queue", NULL}, &names) ||
        !(member = sbpy_member_of(self)))
        return NULL;
    size_t count = sbpy_queues(sbpy_member_use(member)->pool, names, queues);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = action(member->pool, queues[i]);
    PyObject *none = count ? sbpy_none_or_raise(rc) : NULL;
    sbpy_member_drop(member);
    return none;
}

static PyObject *pool_finish(PyObject *self, PyObject *args, PyObject *keywords)
{
    return with_queues(self, args, keywords, "O:finish", slotbag_finish);
}

static PyObject *pool_reopen(PyObject *self, PyObject *args, PyObject *keywords)
{
    return with_queues(self, args, keywords, "O:reopen", slotbag_reopen);
}

static PyObject *pool_depth(PyObject *self, PyObject *args, PyObject *keywords)
{
    int depth = with_queue(self, args, keywords, "O:depth", slotbag_depth);
    return depth < 0 ? NULL : PyLong_FromLong(depth);
}

static PyObject *pool_purge(PyObject *self, PyObject *args, PyObject *keywords)
{
    int removed = with_queue(self, args, keywords, "O:purge", slotbag_purge);
    return removed < 0 ? NULL : PyLong_FromLong(removed);
}

/* _picks(pick): as a tuple for _take() and _request(), since an iterator can be read only once. */
static PyObject *pool_picks(PyObject *Py_UNUSED(self), PyObject *pick)
{
    return pick == Py_None ? Py_NewRef(Py_None) : sbpy_picks(pick);
}

static PyObject *pool_end_waits(struct pool *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    if (self->member)
        self->member->waits_ended = true;
    Py_RETURN_NONE;
}

static PyObject *pool_closed(struct pool *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    return PyBool_FromLong(!self->member);
}

static PyMethodDef methods[] = {
    {"borrow", SBPY_METHOD(pool_borrow), METH_FASTCALL | METH_KEYWORDS,
     "borrow($self, /, timeout=None, *, pick=None)\n--\n\n"
     "Borrow a slot, with one of the values in `pick` if given.\n"
     "Raises TimeoutError after `timeout` seconds."},
    {"borrow_many", SBPY_METHOD(pool_borrow_many), METH_FASTCALL | METH_KEYWORDS,
     "borrow_many($self, /, n, timeout=None, *, pick=None)\n--\n\n"
     "Borrow n slots, or none. Raises TimeoutError after `timeout` seconds."},
    {"recv", SBPY_METHOD(pool_recv), METH_FASTCALL | METH_KEYWORDS,
     "recv($self, /, queue, timeout=None)\n--\n\n"
     "Take the oldest buffer from a queue. Raises TimeoutError after `timeout` seconds,\n"
     "and EOFError at the end of the stream."},
    {"messages", SBPY_METHOD(sbpy_pool_messages), METH_VARARGS | METH_KEYWORDS,
     "messages($self, /, queue, timeout=None)\n--\n\n"
     "Iterate over a queue's messages until its stream ends. Each lease lasts for one pass of the\n"
     "loop, as if that were a `with` block. `timeout` is for each message."},
    {"finish", SBPY_METHOD(pool_finish), METH_VARARGS | METH_KEYWORDS,
     "finish($self, /, queue)\n--\n\n"
     "Refuse new messages to a queue, or to a list of queues.\n"
     "A stream ends once those that were sent have been dealt with."},
    {"reopen", SBPY_METHOD(pool_reopen), METH_VARARGS | METH_KEYWORDS,
     "reopen($self, /, queue)\n--\n\nUndo finish()."},
    {"depth", SBPY_METHOD(pool_depth), METH_VARARGS | METH_KEYWORDS,
     "depth($self, /, queue)\n--\n\nHow many messages are waiting in a queue."},
    {"purge", SBPY_METHOD(pool_purge), METH_VARARGS | METH_KEYWORDS,
     "purge($self, /, queue)\n--\n\nRemove the messages that wait in a queue, and count them."},
    {"close", SBPY_METHOD(pool_close), METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Refuse new calls, and leave the pool once the leases and waits under way have ended."},
    {"_open", SBPY_METHOD(pool_open), METH_VARARGS, NULL},
    {"_picks", pool_picks, METH_O, NULL},
    {"_take", SBPY_METHOD(pool_take), METH_VARARGS, NULL},
    {"_end_waits", SBPY_METHOD(pool_end_waits), METH_NOARGS, NULL},
    {"_request", SBPY_METHOD(pool_request), METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"closed", (getter)pool_closed, NULL, "Whether close() has been called.", NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_dealloc, pool_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

struct sbpy_type sbpy_pool_type = {.spec = {"slotbag._slotbag.Pool", sizeof(struct pool), 0,
                                            Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE,
                                            type_slots}};
