/* Whether what ends a block or a loop means that its work has failed, and the end of the program.
 */
#include "client/python/extension/binding.h"

#define AFTER_YIELD 1 /* RESUME's argument, in its two low bits */
#define AFTER_AWAIT 3

static long resume_opcode;
static bool has_crashed;

bool sbpy_failures_load(void)
{
    PyObject *module = PyImport_ImportModule("opcode");
    PyObject *numbers = module ? PyObject_GetAttrString(module, "opmap") : NULL;
    PyObject *number = numbers ? PyMapping_GetItemString(numbers, "RESUME") : NULL;
    resume_opcode = number ? PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    Py_XDECREF(numbers);
    Py_XDECREF(module);
    return resume_opcode >= 0;
}

/* NULL for None, and for an attribute that is missing. */
static PyObject *attribute(PyObject *object, const char *name)
{
    PyObject *value = object ? PyObject_GetAttrString(object, name) : NULL;
    PyErr_Clear();
    if (value == Py_None)
        Py_CLEAR(value);
    return value;
}

static long number_attribute(PyObject *object, const char *name)
{
    PyObject *value = attribute(object, name);
    long number = value && PyLong_Check(value) ? PyLong_AsLong(value) : -1;
    Py_XDECREF(value);
    PyErr_Clear();
    return number;
}

/* Where an exception was thrown into a generator or a coroutine. */
struct suspension {
    int after; /* 0 if it was raised in the ordinary way */
    bool is_async_generator;
};

static struct suspension suspension_of(PyObject *traceback)
{
    PyObject *last = Py_XNewRef(traceback);
    for (PyObject *next = NULL; (next = attribute(last, "tb_next")); last = next)
        Py_DECREF(last);
    PyObject *frame = attribute(last, "tb_frame");
    PyObject *code = attribute(frame, "f_code");
    PyObject *bytes = attribute(code, "co_code");
    long at = number_attribute(last, "tb_lasti");
    struct suspension found = {0};
    if (bytes && at >= 0) {
        const unsigned char *steps = (const unsigned char *)PyBytes_AsString(bytes);
        /* By the version, a suspended frame is at its RESUME or at the instruction before it. */
        at += at < PyBytes_Size(bytes) && steps[at] == resume_opcode ? 0 : 2;
        if (at + 1 < PyBytes_Size(bytes) && steps[at] == resume_opcode)
            found.after = steps[at + 1] & 3;
        found.is_async_generator = number_attribute(code, "co_flags") & SBPY_ASYNC_GENERATOR;
    }
    Py_XDECREF(bytes);
    Py_XDECREF(code);
    Py_XDECREF(frame);
    Py_XDECREF(last);
    return found;
}

static bool is_cancellation(PyObject *type)
{
    PyObject *asyncio = PyMapping_GetItemString(PyImport_GetModuleDict(), "asyncio");
    PyObject *cancelled = attribute(asyncio, "CancelledError");
    Py_XDECREF(asyncio);
    Py_XDECREF(cancelled);
    return type == cancelled;
}

static bool is_success(PyObject *system_exit)
{
    PyObject *code = PyObject_GetAttrString(system_exit, "code");
    bool is_zero = code && (code == Py_None || (PyLong_Check(code) && PyLong_AsLong(code) == 0));
    Py_XDECREF(code);
    PyErr_Clear();
    return is_zero;
}

/* Takes the answer. If there is none, the message is kept. */
static bool is_not_denied(PyObject *answer)
{
    bool may_be = answer != Py_False;
    Py_XDECREF(answer);
    PyErr_Clear();
    return may_be;
}

static bool is_from_signal_handler(PyObject *traceback)
{
    static struct sbpy_function function = {.module = "slotbag._signals",
                                            .name = "is_from_handler"};
    return traceback && traceback != Py_None && is_not_denied(sbpy_call(&function, "O", traceback));
}

static bool is_unwinding(void)
{
    static struct sbpy_function function = {.module = "slotbag._unwinding", .name = "is_unwinding"};
    return Py_IsInitialized() ? is_not_denied(sbpy_call(&function, "")) : has_crashed;
}

static bool failed_beyond_generator(const struct sbpy_lease *lease)
{
    return Py_IsInitialized() && is_not_denied(sbpy_generators_failed(lease));
}

bool sbpy_is_failure(const struct sbpy_lease *lease, PyObject *type, PyObject *value,
                     PyObject *traceback)
{
    if (PyErr_GivenExceptionMatches(type, PyExc_SystemExit))
        return !is_success(value) || is_from_signal_handler(traceback);
    /* A generator that is left early is at a yield. An abandoned task is in the middle of work. */
    if (PyErr_GivenExceptionMatches(type, PyExc_GeneratorExit))
        return suspension_of(traceback).after == AFTER_AWAIT || is_unwinding() ||
               failed_beyond_generator(lease);
    if (!is_cancellation(type))
        return true;
    /* A task closes an async generator that was left early, and asyncio.run() may cancel that. */
    struct suspension suspension = suspension_of(traceback);
    return !suspension.is_async_generator || suspension.after != AFTER_YIELD ||
           failed_beyond_generator(lease);
}

PyObject *sbpy_before_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    has_crashed = PySys_GetObject("last_value") != NULL;
    sb_lingering_leave(NULL, sbpy_is_only_thread()); /* or they would count as a dead holder's */
    Py_RETURN_NONE;
}
