/*
 * What stands in for the GIL in a free-threaded Python. With a GIL, all of this is nothing.
 *
 * Every function that Python calls, and that reads or changes a field, begins with SBPY_LOCK. A
 * lock for each object would not do, since windows.h allows one call at a time in a process.
 *
 * The lock is a critical section, so like the GIL it is given up whenever its thread sleeps: in
 * PyEval_SaveThread(), in Python code, or for the lock of a list, a dict or a str. After any of
 * those, a pool may have been closed and a lease may have ended. Unlike the GIL, it does not stop
 * other threads' Python code, so a reference into a list or a dict must be a strong one.
 */
#ifndef SBPY_LOCK_H
#define SBPY_LOCK_H

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030b0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <assert.h>
#include <stdbool.h>

#ifdef Py_GIL_DISABLED

#if PY_VERSION_HEX < 0x030e0000
#error "without the GIL, slotbag needs Python 3.14 or later"
#endif

struct sbpy_lock {
    PyCriticalSection section;
    struct sbpy_lock *outer;
    bool is_taken;
};

void sbpy_lock(struct sbpy_lock *lock);
void sbpy_unlock(struct sbpy_lock *lock);
struct sbpy_lock *sbpy_unlock_innermost(void);
void sbpy_relock(struct sbpy_lock *const *lock);

/* Both last until the end of the scope. */
#define SBPY_LOCK                                                                                  \
    __attribute__((cleanup(sbpy_unlock))) struct sbpy_lock scope_lock;                             \
    sbpy_lock(&scope_lock)
/* For Python code that may take long, or switch to another greenlet without sleeping. */
#define SBPY_UNLOCK                                                                                \
    __attribute__((cleanup(sbpy_relock))) struct sbpy_lock *given_up = sbpy_unlock_innermost()

bool sbpy_is_locked(void);
#define SBPY_ASSERT_LOCKED assert(sbpy_is_locked())

bool sbpy_lock_load(PyObject *module);

/* For a new object: it will be freed by the thread that drops it, and at once. */
void sbpy_disown(PyObject *object);
/* For a thread in a long wait: frees the objects that it made and that others have dropped. */
bool sbpy_free_dropped(void);

#else

#define SBPY_LOCK (void)0
#define SBPY_UNLOCK (void)0
#define SBPY_ASSERT_LOCKED (void)0
#define sbpy_lock_load(module) true
#define sbpy_disown(object) (void)0
#define sbpy_free_dropped() true

#endif

#endif
