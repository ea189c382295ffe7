#include "client/python/extension/lock.h"

#ifdef Py_GIL_DISABLED

#include <pthread.h>

static PyMutex mutex;
static _Thread_local struct sbpy_lock *innermost;
static PyObject *do_nothing;

/* At exit no other thread runs, and one of them may have been handed the mutex as it stopped. */
void sbpy_lock(struct sbpy_lock *lock)
{
    lock->is_taken = !Py_IsFinalizing();
    if (lock->is_taken)
        PyCriticalSection_BeginMutex(&lock->section, &mutex);
    lock->outer = innermost;
    innermost = lock;
}

void sbpy_unlock(struct sbpy_lock *lock)
{
    innermost = lock->outer;
    if (lock->is_taken)
        PyCriticalSection_End(&lock->section);
}

struct sbpy_lock *sbpy_unlock_innermost(void)
{
    struct sbpy_lock *lock = innermost;
    if (lock)
        sbpy_unlock(lock);
    return lock;
}

void sbpy_relock(struct sbpy_lock *const *lock)
{
    if (*lock)
        sbpy_lock(*lock);
}

bool sbpy_is_locked(void)
{
    return innermost;
}

/* Python stops the other threads for a fork, but one may have been handed the mutex even so. */
static void after_fork_in_child(void)
{
    if (!innermost)
        mutex = (PyMutex){0};
}

bool sbpy_lock_load(PyObject *module)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
    PyObject *globals = PyDict_New();
    do_nothing = globals ? PyRun_String("lambda: None", Py_eval_input, globals, NULL) : NULL;
    Py_XDECREF(globals);
    return do_nothing && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) == 0;
}

/*
 * An object is otherwise freed by the thread that made it, when that next runs Python code. It may
 * be asleep for good, as an executor's is after unpickling its last result, with a slot held.
 * Py_SET_REFCNT() gives an object of another thread a count that all threads share.
 */
void sbpy_disown(PyObject *object)
{
    object->ob_tid = 0;
    Py_SET_REFCNT(object, 1);
}

/* The interpreter does it on entering any function. A view that it frees may be the awaited slot.
 */
bool sbpy_free_dropped(void)
{
    PyObject *none = PyObject_CallNoArgs(do_nothing);
    Py_XDECREF(none);
    return none;
}

#endif
