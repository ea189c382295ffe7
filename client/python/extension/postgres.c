/* The calls by which a PostgreSQL driver comes to use a lease's connection. */
#include "client/python/extension/binding.h"

/* _postgres_options(libpq_version) gives a connection string. */
PyObject *sbpy_postgres_options(struct sbpy_lease *self, PyObject *args)
{
    SBPY_LOCK;
    int version = 0;
    if (!PyArg_ParseTuple(args, "i", &version) || !sbpy_lease_check(self))
        return NULL;
    char options[SLOTBAG_POSTGRES_OPTIONS_SIZE];
    int rc = slotbag_postgres_options(self->member->pool, &self->slot, version, options,
                                      sizeof(options));
    return rc < 0 ? sbpy_raise(rc) : PyUnicode_DecodeFSDefault(options);
}

/* Gives the parameters as bytes, or None. Never waits: it raises BlockingIOError instead. */
PyObject *sbpy_postgres_reset(struct sbpy_lease *self, PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    if (!sbpy_lease_check(self))
        return NULL;
    const char *parameters = NULL;
    int rc = slotbag_postgres_reset(self->member->pool, &self->slot, 0, &parameters);
    if (rc == -EAGAIN) {
        errno = EAGAIN;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    if (rc < 0 || !parameters)
        return rc < 0 ? sbpy_raise(rc) : Py_NewRef(Py_None);
    const char *end = parameters;
    while (*end) {
        end += strlen(end) + 1;
        end += strlen(end) + 1; /* a value may be empty, but not a name */
    }
    return PyBytes_FromStringAndSize(parameters, end + 1 - parameters);
}

/* postgres_tell(driver_fd, parameters) takes only what a reset gave. */
PyObject *sbpy_postgres_tell(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd = -1;
    const char *parameters = NULL;
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "iy#", &fd, &parameters, &length))
        return NULL;
    if (length == 0 || parameters[length - 1] || (length > 1 && parameters[length - 2]))
        return PyErr_Format(PyExc_ValueError, "the parameters are incomplete");
    int rc = slotbag_postgres_tell(fd, parameters);
    return rc < 0 ? sbpy_raise(rc) : Py_NewRef(Py_None);
}
