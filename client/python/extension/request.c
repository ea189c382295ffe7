/*
 * A slotbag_request, for the one coroutine or greenlet that waits for it. The leases stay here
 * until take(), so that its Python code need never have them in a variable (see _waiting.py).
 *
 * It has no descriptor. An event loop has one ReadyList, whose descriptor is readable while any of
 * its requests is worth finishing, whatever their pools.
 */
#include "client/python/extension/binding.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

#include "client/python/extension/picks.h"

struct ready_list {
    PyObject head;
    int fd;
    pid_t pid;             /* a forked child must leave the descriptor and the mutex alone */
    pthread_mutex_t mutex; /* the library's thread adds to the list without the GIL */
    TAILQ_HEAD(, pollable) requests;
};

struct pollable {
    PyObject head;
    struct sbpy_member *member;
    struct slotbag_request *request; /* NULL once closed */
    size_t n;                        /* 0 in a wait for room */
    PyObject *leases;                /* between finish() and take() */
    struct ready_list *_Atomic list;
    TAILQ_ENTRY(pollable) link;
    _Atomic bool is_listed;
};

static void add_to_list(void *request)
{
    struct pollable *self = request;
    struct ready_list *list = self->list;
    if (!list)
        return; /* its first finish() is yet to come */
    pthread_mutex_lock(&list->mutex);
    bool was_empty = TAILQ_EMPTY(&list->requests);
    if (!atomic_exchange(&self->is_listed, true))
        TAILQ_INSERT_TAIL(&list->requests, self, link);
    pthread_mutex_unlock(&list->mutex);
    if (was_empty)
        eventfd_write(list->fd, 1);
}

static void remove_from_list(struct pollable *self)
{
    struct ready_list *list = self->list;
    if (!self->is_listed || list->pid != getpid())
        return;
    pthread_mutex_lock(&list->mutex);
    TAILQ_REMOVE(&list->requests, self, link);
    self->is_listed = false;
    pthread_mutex_unlock(&list->mutex);
}

static PyObject *request_new(struct sbpy_member *member, size_t n, int queue,
                             const char *const values[])
{
    struct pollable *self = PyObject_New(struct pollable, sbpy_request_type.object);
    if (!self)
        return NULL;
    *self = (struct pollable){.head = self->head, .n = n};
    sbpy_disown(&self->head);
    self->member = sbpy_member_use(member); /* first, since another thread may end its lease */
    PyThreadState *thread = PyEval_SaveThread();
    int rc =
        values ? sb_task_request_values(member->pool, values, n, add_to_list, self, &self->request)
               : sb_task_request(member->pool, n ?: 1, queue, add_to_list, self, &self->request);
    PyEval_RestoreThread(thread);
    if (rc < 0) {
        sbpy_raise(rc);
        sbpy_member_drop(member);
        Py_DECREF(self);
        return NULL;
    }
    return &self->head;
}

PyObject *sbpy_request_new(struct sbpy_member *member, size_t n, int queue)
{
    return request_new(member, n, queue, NULL);
}

PyObject *sbpy_request_values_new(struct sbpy_member *member, size_t n, const char *const values[])
{
    return request_new(member, n, -1, values);
}

PyObject *sbpy_lease_request_room(struct sbpy_lease *self, PyObject *names)
{
    SBPY_LOCK;
    int queues[SB_MAX_QUEUES];
    size_t count = sbpy_lease_queues(self, names, queues);
    if (!count || !sbpy_lease_check(self))
        return NULL;
    int line = sb_line_for_room(self->member->pool, queues, count);
    return line < 0 ? sbpy_raise(line) : sbpy_request_new(self->member, 0, line);
}

/* Once, before the first finish(). */
static PyObject *request_report_to(struct pollable *self, PyObject *list)
{
    SBPY_LOCK;
    if (self->list || !Py_IS_TYPE(list, sbpy_ready_list_type.object))
        return PyErr_Format(PyExc_TypeError, "a request reports to one ReadyList");
#ifdef Py_GIL_DISABLED
    PyUnstable_EnableTryIncRef(&self->head);
#endif
    self->list = (struct ready_list *)Py_NewRef(list);
    Py_RETURN_NONE;
}

static PyObject *request_unlist(struct pollable *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    remove_from_list(self);
    Py_RETURN_NONE;
}

/* False while the request must wait. */
static PyObject *request_finish(struct pollable *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    struct slotbag_lease *slots = sbpy_slots_new(self->n);
    if (!slots)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = slotbag_request_finish(self->request, slots);
    PyEval_RestoreThread(thread);
    if (rc == 0 && self->n)
        self->leases = sbpy_lease_list(self->member, slots, self->n);
    PyMem_Free(slots);
    if (rc == -EAGAIN)
        Py_RETURN_FALSE;
    if (rc < 0)
        return self->n ? sbpy_raise_receive(rc) : sbpy_raise(rc);
    return self->leases || !self->n ? Py_NewRef(Py_True) : NULL;
}

static PyObject *request_take(struct pollable *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    PyObject *leases = self->leases;
    self->leases = NULL;
    return leases ? leases : PyErr_Format(PyExc_ValueError, "the request has not finished");
}

static PyObject *request_enter(PyObject *self, PyObject *Py_UNUSED(none))
{
    return Py_NewRef(self);
}

static void close_request(struct pollable *self)
{
    Py_CLEAR(self->leases);
    if (self->request) {
        slotbag_request_close(self->request);
        self->request = NULL;
        remove_from_list(self);
        Py_XDECREF((PyObject *)atomic_exchange(&self->list, NULL));
        sbpy_member_drop(self->member);
    }
}

/* Leases are still here only if an exception came before take(), and that ends them. */
static PyObject *request_exit(struct pollable *self, PyObject *exception)
{
    SBPY_LOCK;
    PyObject *none = self->leases ? PyObject_CallMethod(self->leases, "__exit__", "O", exception)
                                  : Py_NewRef(Py_None);
    close_request(self);
    return none;
}

static void request_dealloc(struct pollable *self)
{
    SBPY_LOCK;
    close_request(self);
    sbpy_free(self);
}

static PyMethodDef methods[] = {
    {"report_to", SBPY_METHOD(request_report_to), METH_O, NULL},
    {"unlist", SBPY_METHOD(request_unlist), METH_NOARGS, NULL},
    {"finish", SBPY_METHOD(request_finish), METH_NOARGS, NULL},
    {"take", SBPY_METHOD(request_take), METH_NOARGS, NULL},
    {"__enter__", request_enter, METH_NOARGS, NULL},
    {"__exit__", SBPY_METHOD(request_exit), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_dealloc, request_dealloc},
    {Py_tp_methods, methods},
    {0},
};

struct sbpy_type sbpy_request_type = {
    .spec = {"slotbag._slotbag.Request", sizeof(struct pollable), 0, SBPY_FINAL, type_slots}};

static PyObject *list_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                          PyObject *Py_UNUSED(keywords))
{
    SB_AUTO_CLOSE int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    struct ready_list *self = PyObject_New(struct ready_list, type);
    if (!self)
        return NULL;
    *self = (struct ready_list){.head = self->head,
                                .fd = sb_take_fd(&fd),
                                .pid = getpid(),
                                .mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&self->requests);
    return &self->head;
}

static PyObject *list_fileno(struct ready_list *self, PyObject *Py_UNUSED(none))
{
    return PyLong_FromLong(self->fd);
}

/* Without a GIL, a request that has been dropped stays listed while its tp_dealloc awaits the lock.
 */
static bool take_reference(struct pollable *request)
{
#ifdef Py_GIL_DISABLED
    return PyUnstable_TryIncRef(&request->head);
#else
    return Py_NewRef(&request->head);
#endif
}

/* Only a None makes the descriptor quiet, so an exception before unlist() loses no request. */
static PyObject *list_first(struct ready_list *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    pthread_mutex_lock(&self->mutex);
    struct pollable *first = TAILQ_FIRST(&self->requests);
    while (first && !take_reference(first))
        first = TAILQ_NEXT(first, link);
    if (TAILQ_EMPTY(&self->requests))
        eventfd_read(self->fd, &(eventfd_t){0});
    pthread_mutex_unlock(&self->mutex);
    return first ? &first->head : Py_NewRef(Py_None);
}

static void list_dealloc(struct ready_list *self)
{
    close(self->fd);
    sbpy_free(self);
}

static PyMethodDef list_methods[] = {
    {"fileno", SBPY_METHOD(list_fileno), METH_NOARGS, NULL},
    {"first", SBPY_METHOD(list_first), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot list_slots[] = {
    {Py_tp_new, list_new},
    {Py_tp_dealloc, list_dealloc},
    {Py_tp_methods, list_methods},
    {0},
};

struct sbpy_type sbpy_ready_list_type = {.spec = {"slotbag._slotbag.ReadyList",
                                                  sizeof(struct ready_list), 0,
                                                  Py_TPFLAGS_IMMUTABLETYPE, list_slots}};
