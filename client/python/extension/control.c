/* Requests to the daemon, so that Python need run no program, nor pass one a password. */
#include "client/python/extension/control.h"

#include <sys/stat.h>

static const struct {
    const char *name;
    enum sb_op op;
    uint16_t flags;
    uint32_t index;
} requests[] = {
    {"create", SB_OP_CREATE, 0, 0},
    {"set", SB_OP_SET, 0, 0},
    {"refresh", SB_OP_REFRESH, 0, 0},
    {"disconnect", SB_OP_REFRESH, SB_REQUEST_ON_DEMAND, 0},
    {"want", SB_OP_WANT, 0, 0},
    {"holders", SB_OP_DIAGNOSE, 0, SB_TOPIC_HOLDERS},
    {"metrics", SB_OP_METRICS, 0, 0},
    {"shortage", SB_OP_DIAGNOSE, 0, SB_TOPIC_SHORTAGE},
    {"forget-host", SB_OP_FORGET_HOST, 0, 0},
};

static bool read_pairs(PyObject *pairs, struct sb_settings *settings)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(pairs); i++) {
        const char *pair = sbpy_text(PyTuple_GetItem(pairs, i), "a setting");
        if (!pair)
            return false;
        struct sb_error error;
        int rc = sb_settings_put_pair(settings, pair, &error);
        if (rc < 0) {
            sbpy_raise_text(rc, error.text);
            return false;
        }
    }
    return true;
}

/* shown_settings(*pairs) checks a new pool's settings, and gives all but its passwords. */
static PyObject *shown_settings(PyObject *Py_UNUSED(module), PyObject *pairs)
{
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    if (!read_pairs(pairs, &settings))
        return NULL;
    struct sb_error error;
    int rc = sb_settings_finish(&settings, &error);
    if (rc < 0)
        return sbpy_raise_text(rc, error.text);
    PyObject *shown = PyDict_New();
    for (int key = 0; shown && key < SB_KEY_COUNT; key++) {
        if (!settings.text[key] || sb_setting_table[key].form == SB_FORM_PASSWORD)
            continue;
        PyObject *value = PyUnicode_DecodeFSDefault(settings.text[key]);
        if (!value || PyDict_SetItemString(shown, sb_setting_table[key].name, value) < 0)
            Py_CLEAR(shown);
        Py_XDECREF(value);
    }
    return shown;
}

/* environment(*pairs) gives what a create with these settings would send of ours now. */
static PyObject *environment_for(PyObject *Py_UNUSED(module), PyObject *pairs)
{
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    if (!read_pairs(pairs, &settings))
        return NULL;
    struct sb_environment environment = {0};
    struct sb_error error;
    int rc = sb_environment_capture_for(&settings, &environment, &error);
    SB_AUTO_FREE char *bytes = environment.bytes;
    return rc < 0 ? sbpy_raise_text(rc, error.text)
                  : PyBytes_FromStringAndSize(bytes, environment.length);
}

static PyObject *read_report(int file)
{
    struct stat status;
    SB_AUTO_FREE char *text = fstat(file, &status) < 0 ? NULL : malloc((size_t)status.st_size + 1);
    ssize_t length = text ? pread(file, text, (size_t)status.st_size, 0) : -1;
    return length < 0 ? PyErr_SetFromErrno(PyExc_OSError)
                      : PyUnicode_DecodeUTF8(text, length, "replace");
}

/* control(what, name, pairs=(), timeout=None, environment=None) gives a remark or a report. */
static PyObject *control(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *what = NULL;
    const char *name = NULL;
    PyObject *pairs = NULL;
    PyObject *timeout = NULL;
    int timeout_ms = -1;
    char *environment = NULL;
    Py_ssize_t environment_length = 0;
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    if (!PyArg_ParseTuple(args, "ss|O!Oz#:control", &what, &name, &PyTuple_Type, &pairs, &timeout,
                          &environment, &environment_length) ||
        !sbpy_timeout_ms(timeout, &timeout_ms) || (pairs && !read_pairs(pairs, &settings)))
        return NULL;
    size_t at = 0;
    while (at < SB_LENGTH(requests) && strcmp(requests[at].name, what) != 0)
        at++;
    if (at == SB_LENGTH(requests))
        return PyErr_Format(PyExc_ValueError, "there is no request '%s'", what);

    enum sb_op op = requests[at].op;
    struct sb_call call;
    struct sb_answer answer = {.fds = {SB_NO_FDS}};
    struct sb_error error;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = op == SB_OP_CREATE ? sb_call_creating(&call, op, name, &settings, &error)
                                : sb_call_existing(&call, op, name, &error);
    call.request.flags = requests[at].flags;
    call.request.index = requests[at].index;
    call.settings = &settings;
    call.environment = (struct sb_environment){environment, (uint32_t)environment_length};
    call.timeout_ms = timeout_ms < 0 ? 0 : timeout_ms;
    if (rc == 0)
        rc = sb_call(&call, &answer, &error);
    PyEval_RestoreThread(thread);
    if (rc < 0)
        return sbpy_raise_text(rc, error.text);
    const char *message = answer.reply.message.text;
    PyObject *result = op == SB_OP_METRICS
                           ? read_report(answer.fds[0])
                           : PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    sb_close_fds(answer.fds);
    return result;
}

/* What a setting takes: "list", "bounds", "switch", "mode", "time" or "text". */
static PyObject *form(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *text = sbpy_text(name, "a setting");
    if (!text)
        return NULL;
    struct sb_error error;
    int key = sb_settings_key(text, strlen(text), &error);
    if (key < 0)
        return sbpy_raise_text(key, error.text);
    enum sb_form found = sb_setting_table[key].form;
    return PyUnicode_FromString(found == SB_FORM_BOUNDS   ? "bounds"
                                : sb_is_list(found)       ? "list"
                                : found == SB_FORM_SWITCH ? "switch"
                                : found == SB_FORM_MODE   ? "mode"
                                : found == SB_FORM_TIME   ? "time"
                                                          : "text");
}

static PyObject *setting_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    PyObject *names = PyList_New(SB_KEY_COUNT);
    for (int key = 0; names && key < SB_KEY_COUNT; key++) {
        PyObject *name = PyUnicode_FromString(sb_setting_table[key].name);
        if (!name || PyList_SetItem(names, key, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

/* The library's handle behind a Pool, or NULL with an exception. */
static struct slotbag *handle_of(PyObject *pool)
{
    if (!PyObject_TypeCheck(pool, sbpy_pool_type.object)) {
        PyErr_Format(PyExc_TypeError, "expected a Pool, not %R", Py_TYPE(pool));
        return NULL;
    }
    const struct sbpy_member *member = sbpy_member_of(pool);
    return member ? member->pool : NULL;
}

static bool ask(const struct sb_call *call, struct sb_answer *answer)
{
    struct sb_error error;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = sb_call(call, answer, &error);
    PyEval_RestoreThread(thread);
    if (rc < 0)
        sbpy_raise_text(rc, error.text);
    return rc >= 0;
}

/* destroy(name or Pool, force, local=False) */
static PyObject *destroy(PyObject *Py_UNUSED(module), PyObject *args)
{
    SBPY_LOCK;
    PyObject *pool = NULL;
    int force = 0;
    int local = 0;
    if (!PyArg_ParseTuple(args, "Op|p:destroy", &pool, &force, &local))
        return NULL;
    struct sb_call call;
    if (PyObject_TypeCheck(pool, sbpy_pool_type.object)) {
        struct slotbag *handle = handle_of(pool);
        if (!handle)
            return NULL;
        call = sb_call_about(handle, SB_OP_DESTROY);
    } else {
        const char *name = sbpy_text(pool, "a pool's name");
        struct sb_error error;
        int rc = name ? sb_call_existing(&call, SB_OP_DESTROY, name, &error) : 0;
        if (!name || rc < 0)
            return name ? sbpy_raise_text(rc, error.text) : NULL;
    }
    sb_prepare_destroy(&call, force);
    call.request.flags |= local ? SB_REQUEST_LOCAL : 0;
    return ask(&call, &(struct sb_answer){0}) ? Py_NewRef(Py_None) : NULL;
}

/* change(pool, *pairs) */
static PyObject *change(PyObject *Py_UNUSED(module), PyObject *args)
{
    SBPY_LOCK;
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    PyObject *pool = PyTuple_GetItem(args, 0);
    PyObject *pairs = pool ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    struct slotbag *handle = pairs && read_pairs(pairs, &settings) ? handle_of(pool) : NULL;
    struct sb_call call = handle ? sb_call_about(handle, SB_OP_SET) : (struct sb_call){0};
    Py_XDECREF(pairs);
    if (!handle)
        return NULL;
    struct sb_error error;
    int rc = sb_prepare_set(&call, &settings, &error);
    if (rc < 0)
        return sbpy_raise_text(rc, error.text);
    return ask(&call, &(struct sb_answer){0}) ? Py_NewRef(Py_None) : NULL;
}

/* In the order of slotbag.Counts. */
static PyObject *counts(PyObject *Py_UNUSED(module), PyObject *pool)
{
    SBPY_LOCK;
    struct slotbag *handle = handle_of(pool);
    if (!handle)
        return NULL;
    struct slotbag_counts now = {.size = sizeof(now)};
    int rc = slotbag_counts(handle, &now);
    return rc < 0 ? sbpy_raise(rc)
                  : Py_BuildValue("IIIIIIOkkk", now.slots, now.free, now.held, now.queued,
                                  now.set_aside, now.waiting, now.paused ? Py_True : Py_False,
                                  now.waits, now.timeouts, now.reclaimed);
}

/* 0 unless the pool is temporary. */
static PyObject *temporary_id(PyObject *Py_UNUSED(module), PyObject *pool)
{
    SBPY_LOCK;
    struct slotbag *handle = handle_of(pool);
    if (!handle)
        return NULL;
    const struct sb_membership *membership = sb_membership_of(handle);
    return PyLong_FromUnsignedLongLong(membership->is_temporary ? membership->pool_id : 0);
}

/* A descriptor that keeps a temporary pool for as long as any process has it open. */
static PyObject *hold(PyObject *Py_UNUSED(module), PyObject *pool)
{
    SBPY_LOCK;
    struct slotbag *handle = handle_of(pool);
    if (!handle)
        return NULL;
    struct sb_call call = sb_call_about(handle, SB_OP_HOLD);
    struct sb_answer answer;
    return ask(&call, &answer) ? PyLong_FromLong(answer.fds[SB_FD_SEGMENT]) : NULL;
}

PyMethodDef sbpy_control_functions[] = {
    {"control", control, METH_VARARGS, NULL},
    {"shown_settings", shown_settings, METH_VARARGS, NULL},
    {"environment", environment_for, METH_VARARGS, NULL},
    {"form", form, METH_O, NULL},
    {"setting_names", setting_names, METH_NOARGS, NULL},
    {"destroy", destroy, METH_VARARGS, NULL},
    {"change", change, METH_VARARGS, NULL},
    {"counts", counts, METH_O, NULL},
    {"temporary_id", temporary_id, METH_O, NULL},
    {"hold", hold, METH_O, NULL},
    {0},
};
