/* Requests to the daemon, so that Python need run no program, nor pass one a password. */
#include "client/python/extension/control.h"

#include <sys/stat.h>

static const struct {
    const char *name;
    enum sb_op op;
    uint16_t flags;
    uint32_t index;
} requests[] = {
    {"create", SB_OP_CREATE, 0, 0},   {"set", SB_OP_SET, 0, 0},
    {"refresh", SB_OP_REFRESH, 0, 0}, {"disconnect", SB_OP_REFRESH, SB_REQUEST_ON_DEMAND, 0},
    {"want", SB_OP_WANT, 0, 0},       {"holders", SB_OP_DIAGNOSE, 0, SB_TOPIC_HOLDERS},
    {"metrics", SB_OP_METRICS, 0, 0}, {"destroy by force", SB_OP_DESTROY, SB_REQUEST_FORCE, 0},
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

PyMethodDef sbpy_control_functions[] = {
    {"control", control, METH_VARARGS, NULL},
    {"shown_settings", shown_settings, METH_VARARGS, NULL},
    {"environment", environment_for, METH_VARARGS, NULL},
    {"form", form, METH_O, NULL},
    {0},
};
