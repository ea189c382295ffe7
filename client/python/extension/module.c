/* The module, and its calls that need no open pool. */
#include "client/python/extension/binding.h"
#include "client/python/extension/control.h"

/* create(name, *pairs) gives the warning, or None. The tuple keeps the strings alive while the GIL
 * is given up. */
static PyObject *create(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t count = PyTuple_Size(args);
    SB_AUTO_FREE const char **texts = calloc((size_t)count + 2, sizeof(*texts));
    if (!texts)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!(texts[i] = sbpy_text(PyTuple_GetItem(args, i), i ? "a setting" : "a pool's name")))
            return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = slotbag_create(texts[0], texts + 1);
    PyEval_RestoreThread(thread);
    return rc < 0 ? sbpy_raise(rc) : Py_BuildValue("z", slotbag_warning());
}

/* The run directory of the daemon that has a pool. */
static PyObject *locate(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *text = sbpy_text(name, "a pool's name");
    if (!text)
        return NULL;
    struct sb_call call;
    struct sb_error error;
    int rc = sb_call_existing(&call, SB_OP_JOIN, text, &error);
    return rc < 0 ? sbpy_raise_text(rc, error.text)
                  : Py_BuildValue("iy", (int)call.run_dir.kind, call.run_dir.path);
}

static PyObject *forget_creation(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *text = sbpy_text(name, "a pool's name");
    if (!text)
        return NULL;
    struct sb_call call;
    if (sb_call_existing(&call, SB_OP_JOIN, text, &(struct sb_error){""}) == 0)
        sb_forget_creation(&call);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"create", create, METH_VARARGS, NULL},
    {"locate", locate, METH_O, NULL},
    {"forget_creation", forget_creation, METH_O, NULL},
    {"postgres_tell", sbpy_postgres_tell, METH_VARARGS, NULL},
    {"import_lease", sbpy_import_lease, METH_VARARGS, NULL},
    {"close_idle", sbpy_close_idle, METH_NOARGS, NULL},
    {"before_fork", sbpy_before_fork, METH_NOARGS, NULL},
    {"after_fork_in_parent", sbpy_after_fork_in_parent, METH_NOARGS, NULL},
    {"after_fork_in_child", sbpy_after_fork_in_child, METH_NOARGS, NULL},
    {"generator_of", sbpy_generator_of, METH_O, NULL},
    {"before_exit", sbpy_before_exit, METH_NOARGS, NULL},
    {0},
};

static bool fill(PyObject *module)
{
    struct sbpy_type *const types[] = {
        &sbpy_pool_type,       &sbpy_lease_type,    &sbpy_leases_type,
        &sbpy_view_type,       &sbpy_request_type,  &sbpy_resp_type,
        &sbpy_ready_list_type, &sbpy_messages_type, &sbpy_await_all_type};
    for (size_t i = 0; i < SB_LENGTH(types); i++) {
        types[i]->object =
            (PyTypeObject *)PyType_FromSpecWithBases(&types[i]->spec, (PyObject *)types[i]->base);
        if (!types[i]->object || PyModule_AddType(module, types[i]->object) < 0)
            return false;
    }
    return sbpy_lock_load(module) && sbpy_views_load() && sbpy_failures_load() &&
           sbpy_generators_load() && PyModule_AddFunctions(module, sbpy_control_functions) == 0 &&
           PyModule_AddIntConstant(module, "FORMAT_MAX", SLOTBAG_FORMAT_MAX) == 0 &&
           PyModule_AddStringConstant(module, "VERSION", SLOTBAG_VERSION) == 0 &&
           PyModule_AddIntConstant(module, "NAMED_RUN_DIR", SB_NAMED_RUN_DIR) == 0;
}

PyMODINIT_FUNC PyInit__slotbag(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "slotbag._slotbag",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module))
        Py_CLEAR(module);
    return module;
}
