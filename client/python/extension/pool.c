/* The base of slotbag.Pool: opening, and the calls that wait. */
#include "client/python/extension/binding.h"

struct pool {
    PyObject head;
    struct sbpy_member *member; /* NULL when closed */
};

static PyObject *pool_close(struct pool *self, PyObject *Py_UNUSED(none))
{
    struct sbpy_member *member = self->member;
    self->member = NULL;
    if (member)
        sbpy_member_drop(member);
    Py_RETURN_NONE;
}

static void pool_dealloc(struct pool *self)
{
    Py_DECREF(pool_close(self, NULL));
    sbpy_free(self);
}

struct sbpy_member *sbpy_member_of(PyObject *pool)
{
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
    return none;
}

/* What a call asks for. It uses the member, since another thread may close the pool meanwhile. */
struct call {
    struct sbpy_member *member;
    size_t n;
    int queue;            /* -1 to borrow */
    PyObject *queue_name; /* or None */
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
    if (queue && (call->queue = sbpy_queue(self->member->pool, queue)) < 0)
        return false;
    call->member = sbpy_member_use(self->member);
    return true;
}

static int call_library(const struct call *call, int timeout_ms, struct slotbag_lease slots[],
                        const struct sb_interrupt *interrupt)
{
    struct slotbag *pool = call->member->pool;
    if (call->queue >= 0)
        return sb_recv(pool, call->queue, timeout_ms, slots, interrupt);
    if (call->n == 1 && !interrupt)
        return slotbag_borrow(pool, timeout_ms, slots);
    return sb_borrow_many(pool, call->n, timeout_ms, slots, interrupt);
}

struct sleeper {
    PyThreadState *thread;
    const struct sbpy_member *member;
};

/* Runs Python's signal handlers. Unless one raises, the wait goes on from its place in line. */
static bool must_stop(void *context)
{
    const struct sleeper *sleeper = context;
    PyEval_RestoreThread(sleeper->thread);
    if (PyErr_CheckSignals() == 0 && sleeper->member->waits_ended)
        PyErr_SetString(PyExc_TimeoutError, "the wait was ended");
    bool raised = PyErr_Occurred() != NULL;
    PyEval_SaveThread();
    return raised;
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
    struct sleeper sleeper = {PyEval_SaveThread(), call->member};
    struct sb_interrupt interrupt = {must_stop, &sleeper};
    sb_lingering_make_room(call->member->pool, call->queue < 0 ? call->n : 0);
    int rc = call_library(call, call->timeout_ms, slots, &interrupt);
    PyEval_RestoreThread(sleeper.thread);
    return rc;
}

/* False if this thread may simply sleep. Otherwise gives a list of leases, or NULL. */
static bool wait_under_gevent(struct pool *self, const struct call *call, PyObject **leases)
{
    static PyObject *gevent;
    if (!gevent && !(gevent = PyUnicode_InternFromString("gevent")))
        return true;
    if (call->timeout_ms == 0 || !PyDict_GetItem(PyImport_GetModuleDict(), gevent))
        return false;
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
        sbpy_raise(rc);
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

static PyObject *acquire_list(struct pool *self, PyObject *n, PyObject *queue, PyObject *timeout)
{
    struct call call;
    if (!begin(&call, self, n, queue, timeout))
        return NULL;
    struct slotbag_lease *slots = sbpy_slots_new(call.n);
    if (!slots) {
        sbpy_member_drop(call.member);
        return NULL;
    }
    PyObject *leases = acquire(self, &call, slots, true);
    PyMem_Free(slots);
    return leases;
}

static PyObject *pool_borrow(struct pool *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords)
{
    static const struct sbpy_signature signature = {"borrow", 0, {"timeout"}};
    PyObject *timeout = NULL;
    if (!sbpy_parse(&signature, args, count, keywords, &timeout))
        return NULL;
    return acquire_one(self, NULL, timeout);
}

static PyObject *pool_recv(struct pool *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    static const struct sbpy_signature signature = {"recv", 1, {"queue", "timeout"}};
    PyObject *values[2] = {NULL};
    if (!sbpy_parse(&signature, args, count, keywords, values))
        return NULL;
    return acquire_one(self, values[0], values[1]);
}

static PyObject *pool_borrow_many(struct pool *self, PyObject *const *args, Py_ssize_t count,
                                  PyObject *keywords)
{
    static const struct sbpy_signature signature = {"borrow_many", 1, {"n", "timeout"}};
    PyObject *values[2] = {NULL};
    if (!sbpy_parse(&signature, args, count, keywords, values))
        return NULL;
    return acquire_list(self, values[0], NULL, values[1]);
}

/* _take(n, queue, timeout): a borrow if the queue is None, and otherwise a receive. */
static PyObject *pool_take(struct pool *self, PyObject *args)
{
    PyObject *n = NULL;
    PyObject *queue = NULL;
    PyObject *timeout = NULL;
    if (!PyArg_ParseTuple(args, "OOO", &n, &queue, &timeout))
        return NULL;
    return acquire_list(self, n, queue == Py_None ? NULL : queue, timeout);
}

/* _request(n, queue): likewise. */
static PyObject *pool_request(struct pool *self, PyObject *args)
{
    PyObject *n = NULL;
    PyObject *queue = NULL;
    struct call call;
    if (!PyArg_ParseTuple(args, "OO", &n, &queue) ||
        !begin(&call, self, n, queue == Py_None ? NULL : queue, NULL))
        return NULL;
    PyObject *request = sbpy_request_new(call.member, call.n, call.queue);
    sbpy_member_drop(call.member);
    return request;
}

static PyObject *pool_end_waits(struct pool *self, PyObject *Py_UNUSED(none))
{
    if (self->member)
        self->member->waits_ended = true;
    Py_RETURN_NONE;
}

static PyObject *pool_closed(struct pool *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(!self->member);
}

static PyMethodDef methods[] = {
    {"borrow", SBPY_METHOD(pool_borrow), METH_FASTCALL | METH_KEYWORDS,
     "borrow($self, /, timeout=None)\n--\n\n"
     "Borrow a slot. Raises TimeoutError after `timeout` seconds."},
    {"borrow_many", SBPY_METHOD(pool_borrow_many), METH_FASTCALL | METH_KEYWORDS,
     "borrow_many($self, /, n, timeout=None)\n--\n\n"
     "Borrow n slots, or none. Raises TimeoutError after `timeout` seconds."},
    {"recv", SBPY_METHOD(pool_recv), METH_FASTCALL | METH_KEYWORDS,
     "recv($self, /, queue, timeout=None)\n--\n\n"
     "Take the oldest buffer from a queue. Raises TimeoutError after `timeout` seconds."},
    {"close", SBPY_METHOD(pool_close), METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Refuse new calls, and leave the pool once the leases and waits under way have ended."},
    {"_open", SBPY_METHOD(pool_open), METH_VARARGS, NULL},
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
