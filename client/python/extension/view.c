/*
 * What a memoryview of a lease is a view of. Its bytes are in a window (client/lib/windows.h),
 * which lasts for as long as the lease or any of its views does.
 *
 * The tempting design has the lease export its buffer and count the exports. But
 * numpy.ndarray(buffer=...) releases its export at once, and keeps only the pointer and the
 * exporter. So each view has an exporter of its own, and the window counts those that are alive.
 */
#include "client/python/extension/binding.h"

struct view {
    PyObject head;
    /* So that it is not dropped while its bytes are in use. NULL where a drop is a normal end. */
    struct sbpy_lease *lease;
    struct sb_window *window;
    size_t length;
    bool read_only;
    LIST_ENTRY(view) link;
};

static LIST_HEAD(, view) views;
static PyObject *count_threads;

bool sbpy_views_load(void)
{
    PyObject *module = PyImport_ImportModule("_thread");
    count_threads = module ? PyObject_GetAttrString(module, "_count") : NULL;
    Py_XDECREF(module);
    return count_threads;
}

PyObject *sbpy_view_new(struct sbpy_lease *lease, size_t length)
{
    if (!lease->window) {
        struct sb_window *window = NULL;
        int rc = sb_window_open(lease->member->windows, &lease->slot, &window);
        if (rc < 0)
            return sbpy_raise(rc);
        window->users = 1;
        lease->window = window;
    }
    struct view *self = PyObject_New(struct view, sbpy_view_type.object);
    if (!self)
        return NULL;
    self->lease = lease->was_unpickled ? NULL : (struct sbpy_lease *)Py_NewRef(&lease->head);
    self->window = lease->window;
    self->window->users++;
    self->length = length;
    self->read_only = lease->slot.flags & SLOTBAG_READ_ONLY;
    sb_window_extend(self->window, &lease->slot, length);
    LIST_INSERT_HEAD(&views, self, link);
    PyObject *memoryview = PyMemoryView_FromObject(&self->head);
    Py_DECREF(self);
    return memoryview;
}

static int view_getbuffer(struct view *self, Py_buffer *buffer, int flags)
{
    return PyBuffer_FillInfo(buffer, &self->head, self->window->data, (Py_ssize_t)self->length,
                             self->read_only, flags);
}

void sbpy_window_drop(struct sb_window *window)
{
    if (--window->users == 0)
        sb_lingering_close(window);
}

static void view_dealloc(struct view *self)
{
    SBPY_LOCK;
    LIST_REMOVE(self, link);
    sbpy_window_drop(self->window);
    Py_XDECREF((PyObject *)self->lease);
    sbpy_free(self);
}

/* Counting by Python, since a library such as OpenBLAS keeps threads that are idle between calls.
 */
bool sbpy_is_only_thread(void)
{
    if (gettid() != getpid() || PyErr_Occurred())
        return false;
#ifdef Py_GIL_DISABLED
    /* A thread is counted only once it runs, and no GIL holds one back that is starting. */
    PyThreadState *thread = PyThreadState_Get();
    return PyInterpreterState_ThreadHead(thread->interp) == thread && !PyThreadState_Next(thread);
#else
    PyObject *others = PyObject_CallNoArgs(count_threads);
    bool is_only = others && PyLong_AsLong(others) == 0;
    Py_XDECREF(others);
    PyErr_Clear();
    return is_only;
#endif
}

int sbpy_detach_views(struct sbpy_lease *lease)
{
    if (!sbpy_window_matters(lease))
        return 0;
    int rc = slotbag_check(lease->member->pool, &lease->slot);
    if (rc < 0)
        return rc;
    sb_window_write_back(lease->window, &lease->slot);
    if (!sbpy_has_views(lease))
        return 0;
    return sb_window_detach(lease->window,
                            lease->slot.flags & SLOTBAG_READ_ONLY || sbpy_is_only_thread());
}

PyObject *sbpy_before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    struct view *view = NULL;
    LIST_FOREACH (view, &views, link)
        sb_window_before_fork(view->window);
    sbpy_members_before_fork();
    Py_RETURN_NONE;
}

PyObject *sbpy_after_fork_in_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    struct view *view = NULL;
    LIST_FOREACH (view, &views, link)
        sb_window_after_fork_in_parent(view->window);
    Py_RETURN_NONE;
}

PyObject *sbpy_after_fork_in_child(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    int rc = 0;
    struct view *view = NULL;
    LIST_FOREACH (view, &views, link)
        rc = sb_window_after_fork_in_child(view->window) ?: rc;
    sbpy_members_after_fork();
    return sbpy_none_or_raise(rc);
}

static PyType_Slot type_slots[] = {
    {Py_tp_dealloc, view_dealloc},
    {Py_bf_getbuffer, view_getbuffer},
    {0},
};

struct sbpy_type sbpy_view_type = {
    .spec = {"slotbag._slotbag.View", sizeof(struct view), 0, SBPY_FINAL, type_slots}};
