/*
 * Reading and writing a lease's connection. A socket object would want a descriptor of its own, and
 * would set O_NONBLOCK, which every process's copy shares.
 *
 * Another thread may end the lease at any time, after which its number may be another file's. So
 * bytes move only under the GIL, without blocking, once the lease is seen to be held.
 */
#include "client/python/extension/binding.h"

#include <poll.h>
#include <time.h>

#define RECHECK_MS 1000 /* poll() is not woken when another thread closes its descriptor */

struct transfer {
    struct sbpy_lease *lease;
    int timeout_ms;
    int64_t deadline_us;
};

static int64_t now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static bool begin(struct transfer *transfer, struct sbpy_lease *lease, PyObject *const *args,
                  Py_ssize_t count)
{
    *transfer = (struct transfer){.lease = lease};
    if (count != 2) {
        PyErr_SetString(PyExc_TypeError, "two arguments are needed");
        return false;
    }
    if (!sbpy_timeout_ms(args[1], &transfer->timeout_ms))
        return false;
    if (transfer->timeout_ms > 0)
        transfer->deadline_us = now_us() + (int64_t)transfer->timeout_ms * 1000;
    return true;
}

/* An OSError, as from a socket that another thread has closed. */
static bool check_open(const struct sbpy_lease *lease)
{
    if (lease->member)
        return sbpy_lease_check(lease);
    sbpy_raise_text(-EBADF, "the connection has been given up");
    return false;
}

/* 1 to try again, 0 if the time is up, and -1 with an exception. */
static int wait_for(const struct transfer *transfer, short events)
{
    int64_t left_ms = transfer->timeout_ms < 0 ? RECHECK_MS : 0;
    if (transfer->timeout_ms > 0)
        left_ms = (transfer->deadline_us - now_us() + 999) / 1000;
    if (left_ms <= 0)
        return 0;
    if (PyErr_CheckSignals() < 0 || !check_open(transfer->lease))
        return -1;
    struct pollfd watched = {.fd = transfer->lease->slot.fd, .events = events};
    PyThreadState *thread = PyEval_SaveThread();
    poll(&watched, 1, left_ms < RECHECK_MS ? (int)left_ms : RECHECK_MS);
    PyEval_RestoreThread(thread);
    return 1;
}

/* _read(size, timeout) gives some bytes, none at the end of the stream, or None after the timeout.
 */
PyObject *sbpy_lease_read(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count)
{
    SBPY_LOCK;
    static char buffer[64 * 1024];
    struct transfer transfer;
    size_t size = 0;
    if (!begin(&transfer, self, args, count) || !sbpy_size(args[0], "size", &size))
        return NULL;
    /* A reply is seldom there already, so the wait comes first. */
    for (int waited = 0; (waited = wait_for(&transfer, POLLIN)) >= 0 && check_open(self);) {
        ssize_t length = recv(self->slot.fd, buffer, size < sizeof(buffer) ? size : sizeof(buffer),
                              MSG_DONTWAIT);
        if (length >= 0)
            return PyBytes_FromStringAndSize(buffer, length);
        if (errno != EAGAIN)
            return PyErr_SetFromErrno(PyExc_OSError);
        if (!waited)
            Py_RETURN_NONE;
    }
    return NULL;
}

/* _write(data, timeout) gives how many bytes were sent, which is all of them unless it timed out.
 */
PyObject *sbpy_lease_write(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count)
{
    SBPY_LOCK;
    struct transfer transfer;
    Py_buffer data;
    if (!begin(&transfer, self, args, count) ||
        PyObject_GetBuffer(args[0], &data, PyBUF_SIMPLE) < 0)
        return NULL;
    Py_ssize_t sent = 0;
    int going = check_open(self) ? 1 : -1;
    while (going > 0 && sent < data.len) {
        ssize_t length = send(self->slot.fd, (char *)data.buf + sent, (size_t)(data.len - sent),
                              MSG_DONTWAIT | MSG_NOSIGNAL);
        if (length >= 0) {
            sent += length;
        } else if (errno != EAGAIN) {
            PyErr_SetFromErrno(PyExc_OSError);
            going = -1;
        } else if ((going = wait_for(&transfer, POLLOUT)) > 0 && !check_open(self)) {
            going = -1;
        }
    }
    PyBuffer_Release(&data);
    return going < 0 ? NULL : PyLong_FromSsize_t(sent);
}
