/* Opening and closing the pools that this process uses. */
#include "client/python/extension/binding.h"

static LIST_HEAD(, sbpy_member) members;
static bool has_closer; /* a thread that calls sbpy_close_idle() */

struct sbpy_member *sbpy_member_open(const struct sb_call *call, uint64_t flags)
{
    struct sbpy_member *member = PyMem_Calloc(1, sizeof(*member));
    if (!member) {
        PyErr_NoMemory();
        return NULL;
    }
    SB_AUTO_CLOSE int data_fd = -1;
    struct sb_call opening = *call;
    opening.data_fd = &data_fd;
    struct sb_control_reply reply;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = sb_open(&opening, flags, &member->pool, &reply);
    PyEval_RestoreThread(thread);
    if (rc == 0) {
        member->buffer_size = reply.membership.size;
        member->traits = sb_kind_traits((enum sb_kind)reply.membership.kind);
        memcpy(member->name, call->request.name, sizeof(member->name));
        if (member->traits->has_buffers)
            rc = sb_windows_new(member->pool, data_fd, &member->windows);
    }
    if (rc == 0) {
        member->pool_id = reply.membership.pool_id;
        LIST_INSERT_HEAD(&members, member, link);
        return member;
    }
    sbpy_raise(rc);
    slotbag_close(member->pool);
    PyMem_Free(member);
    return NULL;
}

void sbpy_member_close(struct sbpy_member *member)
{
    LIST_REMOVE(member, link);
    if (!member->windows || sb_lingering_leave(member->pool, sbpy_is_only_thread())) {
        sb_windows_free(member->windows);
        slotbag_close(member->pool);
    }
    PyMem_Free(member);
}

/* The oldest, which is the likeliest to stay open. */
struct sbpy_member *sbpy_member_find(uint64_t pool_id)
{
    struct sbpy_member *found = NULL;
    struct sbpy_member *member = NULL;
    LIST_FOREACH (member, &members, link)
        if (member->pool_id == pool_id)
            found = member;
    return found;
}

static void stop_keeping(struct sbpy_member *member)
{
    if (!member->is_kept)
        return;
    member->is_kept = false;
    sbpy_member_drop(member);
}

static bool start_closer(void)
{
    static struct sbpy_function start = {.module = "slotbag._handover", .name = "start_closer"};
    if (has_closer)
        return true;
    has_closer = true;
    PyObject *started = sbpy_call(&start, "");
    has_closer = started != NULL;
    Py_XDECREF(started);
    return has_closer;
}

bool sbpy_member_keep(struct sbpy_member *member)
{
    member->was_kept_lately = true;
    if (!member->is_kept) {
        member->is_kept = true;
        sbpy_member_use(member);
        /* A worker that is sent a Pool with each call would otherwise keep thousands. */
        for (struct sbpy_member *other = LIST_FIRST(&members), *next = NULL; other; other = next) {
            next = LIST_NEXT(other, link);
            if (other != member && other->pool_id == member->pool_id && other->is_kept &&
                !sb_holds_any(other->pool))
                stop_keeping(other);
        }
    }
    return member->has_pool || start_closer();
}

void sbpy_member_lose_pool(struct sbpy_member *member, bool is_closed)
{
    member->has_pool = false;
    if (member->is_kept && !is_closed && Py_IsInitialized() && sb_holds_any(member->pool)) {
        PyObject *error[3] = {NULL};
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        if (!start_closer())
            PyErr_WriteUnraisable(NULL);
        PyErr_Restore(error[0], error[1], error[2]);
    } else {
        stop_keeping(member);
    }
    sbpy_member_drop(member);
}

PyObject *sbpy_close_idle(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    SBPY_LOCK;
    has_closer = false;
    for (struct sbpy_member *member = LIST_FIRST(&members), *next = NULL; member; member = next) {
        next = LIST_NEXT(member, link);
        if (!member->is_kept || member->has_pool)
            continue;
        bool is_in_use = member->was_kept_lately || sb_holds_any(member->pool);
        member->was_kept_lately = false;
        has_closer |= is_in_use;
        if (!is_in_use)
            stop_keeping(member);
    }
    return PyBool_FromLong(has_closer);
}

void sbpy_members_before_fork(void)
{
    struct sbpy_member *member = NULL;
    LIST_FOREACH (member, &members, link) {
        sb_end_idle_sleeper(member->pool);
        sb_end_idle_deadline_thread(member->pool);
    }
}

void sbpy_members_after_fork(void)
{
    has_closer = false;
    for (struct sbpy_member *member = LIST_FIRST(&members), *next = NULL; member; member = next) {
        next = LIST_NEXT(member, link);
        stop_keeping(member);
    }
}

/* Runs Python's signal handlers. Unless one raises, the wait goes on from its place in line. */
static bool must_stop(void *context)
{
    const struct sbpy_sleeper *sleeper = context;
    PyEval_RestoreThread(sleeper->thread);
    if (PyErr_CheckSignals() == 0 && sbpy_free_dropped() && sleeper->member->waits_ended)
        PyErr_SetString(PyExc_TimeoutError, "the wait was ended");
    bool raised = PyErr_Occurred() != NULL;
    PyEval_SaveThread();
    return raised;
}

void sbpy_sleep_begin(struct sbpy_sleeper *sleeper, const struct sbpy_member *member)
{
    *sleeper = (struct sbpy_sleeper){{must_stop, sleeper}, PyEval_SaveThread(), member};
}

void sbpy_sleep_end(const struct sbpy_sleeper *sleeper)
{
    PyEval_RestoreThread(sleeper->thread);
}
