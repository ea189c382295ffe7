/* Lease.send(). */
#include "client/python/extension/binding.h"

enum {
    QUEUE,
    LENGTH,
    HEADER,
    TIMEOUT,
    ARGUMENTS
};

struct send {
    PyObject *arguments[ARGUMENTS]; /* None for those left out */
    int timeout_ms;
    int queues[SB_MAX_QUEUES];
    size_t queue_count;
    struct slotbag_message message;
    char header[SLOTBAG_HEADER_MAX];
};

static bool copy_header(PyObject *header, char bytes[SLOTBAG_HEADER_MAX], size_t *size)
{
    if (!PyObject_CheckBuffer(header)) {
        PyErr_Format(PyExc_TypeError, "header must be bytes-like, not %R", Py_TYPE(header));
        return false;
    }
    Py_buffer buffer;
    if (PyObject_GetBuffer(header, &buffer, PyBUF_SIMPLE) < 0)
        return false;
    *size = (size_t)buffer.len;
    if (*size <= SLOTBAG_HEADER_MAX)
        memcpy(bytes, buffer.buf, *size);
    PyBuffer_Release(&buffer);
    if (*size > SLOTBAG_HEADER_MAX)
        PyErr_Format(PyExc_ValueError, "a header may have up to %d bytes, and this one has %zu",
                     SLOTBAG_HEADER_MAX, *size);
    return *size <= SLOTBAG_HEADER_MAX;
}

/* Converting the arguments can run Python code, so the lease is read afterwards. */
static bool prepare(struct send *send, struct sbpy_lease *self)
{
    PyObject **arguments = send->arguments;
    size_t length = 0;
    size_t header_size = 0;
    if (arguments[LENGTH] != Py_None && PyUnicode_Check(arguments[LENGTH])) {
        PyErr_Format(PyExc_TypeError, "length must be an int; put several queues in a list");
        return false;
    }
    if (!sbpy_timeout_ms(arguments[TIMEOUT], &send->timeout_ms) ||
        (arguments[LENGTH] != Py_None && !sbpy_size(arguments[LENGTH], "length", &length)) ||
        (arguments[HEADER] != Py_None &&
         !copy_header(arguments[HEADER], send->header, &header_size)) ||
        !(send->queue_count = sbpy_lease_queues(self, arguments[QUEUE], send->queues)) ||
        !sbpy_lease_message(self, &send->message))
        return false;
    if (arguments[LENGTH] != Py_None && length != send->message.length) {
        send->message.length = length;
        send->message.format = NULL; /* it described other bytes */
    }
    if (arguments[HEADER] != Py_None) {
        send->message.header = send->header;
        send->message.header_size = header_size;
    }
    return true;
}

/* To other threads the lease has ended meanwhile, so that they make no view of what is being sent.
 */
static int wait_and_send(const struct send *send, struct sbpy_lease *self)
{
    struct sbpy_member *member = self->member;
    self->member = NULL;
    struct sbpy_sleeper sleeper;
    sbpy_sleep_begin(&sleeper, member);
    int rc = sb_send_message(member->pool, &self->slot, send->queues, send->queue_count,
                             &send->message, send->timeout_ms, &sleeper.interrupt);
    sbpy_sleep_end(&sleeper);
    self->member = member;
    return rc;
}

/* None if this thread may simply sleep. */
static PyObject *send_under_gevent(const struct send *send, struct sbpy_lease *self)
{
    static struct sbpy_function function = {.module = "slotbag._waiting",
                                            .name = "send_under_gevent"};
    int has_gevent = sbpy_has_gevent();
    if (has_gevent <= 0)
        return has_gevent < 0 ? NULL : Py_NewRef(Py_None);
    return sbpy_call(&function, "OOOOi", self, send->arguments[QUEUE], send->arguments[LENGTH],
                     send->arguments[HEADER], send->timeout_ms);
}

PyObject *sbpy_lease_send(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords)
{
    SBPY_LOCK;
    static const struct sbpy_signature signature = {
        "send", 1, {"queue", "length", "header", "timeout"}, .keyword_only = 2};
    struct send send;
    memset(send.arguments, 0, sizeof(send.arguments));
    if (!sbpy_parse(&signature, args, count, keywords, send.arguments))
        return NULL;
    for (size_t i = 0; i < ARGUMENTS; i++)
        send.arguments[i] = send.arguments[i] ? send.arguments[i] : Py_None;
    if (!prepare(&send, self))
        return NULL;
    int rc = sbpy_detach_views(self);
    if (rc == 0)
        rc = sb_send_message(self->member->pool, &self->slot, send.queues, send.queue_count,
                             &send.message, 0, NULL);
    if (rc == -EAGAIN && send.timeout_ms != 0) {
        PyObject *sent = send_under_gevent(&send, self);
        Py_XDECREF(sent);
        if (sent != Py_None)
            return sent ? Py_NewRef(Py_None) : NULL;
        if (!prepare(&send, self)) /* again, since Python code may have run */
            return NULL;
        if ((rc = sbpy_detach_views(self)) == 0)
            rc = wait_and_send(&send, self);
    }
    if (rc < 0 && !PyErr_Occurred())
        sbpy_raise(rc);
    if ((rc == 0 || rc == -ESTALE) && self->member) /* raising may have let another thread end it */
        sbpy_lease_forget(self);
    return rc < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *sbpy_lease_send_async(PyObject *self, PyObject *args, PyObject *keywords)
{
    SBPY_LOCK;
    static struct sbpy_function function = {.module = "slotbag._waiting", .name = "send_async"};
    PyObject *first = PyTuple_Pack(1, self);
    PyObject *all = first ? PySequence_Concat(first, args) : NULL;
    Py_XDECREF(first);
    return sbpy_call_with(&function, all, keywords);
}
