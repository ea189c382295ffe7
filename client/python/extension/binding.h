/*
 * slotbag._slotbag: the library's calls as Python objects. The GIL guards every field here, and is
 * given up only around calls that may sleep. Where Python has none, lock.h takes its place.
 */
#ifndef SBPY_BINDING_H
#define SBPY_BINDING_H

#include "client/python/extension/lock.h" /* first, for Python.h */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/internal.h"

/* A method of any calling convention, as a PyMethodDef wants it. */
#define SBPY_METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define SBPY_FINAL (Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION)

struct sbpy_type {
    PyType_Spec spec;
    PyTypeObject *base;   /* or NULL */
    PyTypeObject *object; /* once the module is loaded */
};

extern struct sbpy_type sbpy_pool_type, sbpy_lease_type, sbpy_leases_type, sbpy_view_type,
    sbpy_request_type, sbpy_resp_type, sbpy_messages_type, sbpy_await_all_type;

/* conversions.c. What fails has set an exception. */

/* Raises a failure of the library: one with this text, or its last. Always NULL. */
PyObject *sbpy_raise_text(int rc, const char *text);
#define sbpy_raise(rc) sbpy_raise_text(rc, slotbag_errmsg())

/* As that, but the end of a stream is EOFError. */
PyObject *sbpy_raise_receive(int rc);

static inline PyObject *sbpy_none_or_raise(int rc)
{
    return rc < 0 ? sbpy_raise(rc) : Py_NewRef(Py_None);
}

struct sbpy_signature {
    const char *function;
    Py_ssize_t required;
    const char *names[5];    /* ends with NULL */
    Py_ssize_t keyword_only; /* how many of the last */
};

/* Sorts a vectorcall's arguments into `values`, which start as NULL. */
bool sbpy_parse(const struct sbpy_signature *signature, PyObject *const *args, Py_ssize_t count,
                PyObject *keywords, PyObject *values[]);
bool sbpy_timeout_ms(PyObject *seconds, int *timeout_ms);
bool sbpy_size(PyObject *number, const char *what, size_t *size);
const char *sbpy_text(PyObject *string, const char *what);
/*
 * The queue's number, or -1. It has SB_AWAIT_ALL if the name is an AwaitAll. Reading a str or a
 * list may give up the lock, so callers of these two must be users of the pool's member.
 */
int sbpy_queue(struct slotbag *pool, PyObject *name);
/* From one name, or a list or tuple of them. Gives how many, or 0. */
size_t sbpy_queues(struct slotbag *pool, PyObject *names, int queues[SB_MAX_QUEUES]);
/* A new reference. */
PyObject *sbpy_list_item(PyObject *list, Py_ssize_t index);

/* A function of the package's Python code, which is found at its first call. */
struct sbpy_function {
    const char *module;
    const char *name;
    PyObject *_Atomic object;
};

/* Takes the tuple over, which may be NULL after a failure. Gives up the lock. */
PyObject *sbpy_call_with(struct sbpy_function *function, PyObject *args, PyObject *keywords);
#define sbpy_call(function, format, ...)                                                           \
    sbpy_call_with(function, Py_BuildValue("(" format ")", ##__VA_ARGS__), NULL)
/* 1 if the program has imported gevent, 0 if not, or -1. */
int sbpy_has_gevent(void);

/* The end of every tp_dealloc. */
void sbpy_free(void *object);

/*
 * An open pool. Its users are the Pool until it is closed, and each lease, wait and request, so
 * nothing is unmapped or closed under any of them.
 */
struct sbpy_member {
    struct slotbag *pool;
    size_t users;
    uint32_t last_slot;
    bool waits_ended; /* see _waiting.end_waits() */
    size_t buffer_size;
    const struct sb_kind_traits *traits;
    struct sb_windows *windows; /* NULL unless its slots are buffers */
    char name[SB_NAME_SIZE];
    uint64_t pool_id;
    bool has_pool; /* a Pool object has it open */
    bool is_kept;  /* see sbpy_member_keep() */
    bool was_kept_lately;
    LIST_ENTRY(sbpy_member) link;
};

/* Of a Pool. NULL, with an exception, if that is closed. */
struct sbpy_member *sbpy_member_of(PyObject *pool);

static inline struct sbpy_member *sbpy_member_use(struct sbpy_member *member)
{
    SBPY_ASSERT_LOCKED;
    member->users++;
    return member;
}

/* member.c */

/* With no users yet. Gives up the GIL. */
struct sbpy_member *sbpy_member_open(const struct sb_call *call, uint64_t flags);
void sbpy_member_close(struct sbpy_member *member);

/* Any that this process has open, or NULL. */
struct sbpy_member *sbpy_member_find(uint64_t pool_id);
/* Keeps it open while leases are handed to or from it, whatever becomes of its Pool object. */
bool sbpy_member_keep(struct sbpy_member *member);
/* Its Pool object has been closed, or else dropped. */
void sbpy_member_lose_pool(struct sbpy_member *member, bool is_closed);
/* Stops keeping those that have been idle since the last call. Gives whether to call it again. */
PyObject *sbpy_close_idle(PyObject *module, PyObject *unused);
void sbpy_members_before_fork(void);
void sbpy_members_after_fork(void);

/* A thread that waits in the library, without the GIL. */
struct sbpy_sleeper {
    struct sb_interrupt interrupt;
    PyThreadState *thread;
    const struct sbpy_member *member;
};

void sbpy_sleep_begin(struct sbpy_sleeper *sleeper, const struct sbpy_member *member);
void sbpy_sleep_end(const struct sbpy_sleeper *sleeper);

static inline void sbpy_member_drop(struct sbpy_member *member)
{
    SBPY_ASSERT_LOCKED;
    if (--member->users == 0)
        sbpy_member_close(member);
}

/* lease.c */

struct sbpy_lease {
    PyObject head;
    struct sbpy_member *member; /* NULL once the slot has gone */
    struct slotbag_lease slot;
    struct sb_window *window; /* from its first view on. The lease and each view are its users */
    PyObject *format;         /* of the last array, or NULL. sbpy_text() has cached its UTF-8 */
    PyObject *generators;     /* see generators.c; NULL if it came through none */
    bool was_unpickled;
    bool was_read;
    struct sbpy_handover *handover; /* once it has been pickled */
};

/* Takes the slot over, and returns it if it fails. */
PyObject *sbpy_lease_new(struct sbpy_member *member, struct slotbag_lease *slot);
void sbpy_lease_raise_not_held(const struct sbpy_lease *self);
/* Whether the lease is still held. */
static inline bool sbpy_lease_check(const struct sbpy_lease *self)
{
    SBPY_ASSERT_LOCKED;
    if (self->member && sb_check_lease(self->member->pool, &self->slot) == 0)
        return true;
    sbpy_lease_raise_not_held(self);
    return false;
}
/* As sbpy_queues(), in the lease's pool. The lease may have ended by its return. */
size_t sbpy_lease_queues(const struct sbpy_lease *self, PyObject *names, int queues[SB_MAX_QUEUES]);
/* What a send with no arguments would send. */
bool sbpy_lease_message(struct sbpy_lease *self, struct slotbag_message *message);
/* Room for a borrow of n, for PyMem_Free(). */
struct slotbag_lease *sbpy_slots_new(size_t n);

/* lease_end.c */

/* For a lease whose slot has gone. */
void sbpy_lease_forget(struct sbpy_lease *self);
PyObject *sbpy_lease_release(struct sbpy_lease *self, PyObject *unused);
PyObject *sbpy_lease_discard(struct sbpy_lease *self, PyObject *unused);
PyObject *sbpy_lease_put_back(struct sbpy_lease *self, PyObject *args, PyObject *keywords);
PyObject *sbpy_lease_recall(struct sbpy_lease *self, PyObject *unused);
PyObject *sbpy_lease_exit(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count);
void sbpy_lease_dealloc(struct sbpy_lease *self);

/* generators.c */

#define SBPY_GENERATOR 0x20 /* this and the next are of co_flags */
#define SBPY_ASYNC_GENERATOR 0x200

bool sbpy_generators_load(void);
PyObject *sbpy_generator_of(PyObject *module, PyObject *frame);
/* Those that the caller is in, or None. */
PyObject *sbpy_watch_generators(void);
PyObject *sbpy_lease_came_through(struct sbpy_lease *self, PyObject *generators);
/* Both of those, for a message. Takes the lease, which may be NULL, and gives it back. */
PyObject *sbpy_lease_watched(PyObject *lease);
PyObject *sbpy_generators_failed(const struct sbpy_lease *lease);

/* failures.c */

bool sbpy_failures_load(void);
/* False if the program chose to stop. `traceback` may be NULL. */
bool sbpy_is_failure(const struct sbpy_lease *lease, PyObject *type, PyObject *value,
                     PyObject *traceback);
PyObject *sbpy_before_exit(PyObject *module, PyObject *unused);

/* send.c */

PyObject *sbpy_lease_send(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords);
PyObject *sbpy_lease_send_async(PyObject *self, PyObject *args, PyObject *keywords);

/* handover.c */

PyObject *sbpy_lease_export(struct sbpy_lease *self, PyObject *unused);
/* Makes a pickled lease this process's again, unless somebody has unpickled it. */
bool sbpy_lease_take_back(struct sbpy_lease *self);
PyObject *sbpy_import_lease(PyObject *module, PyObject *args);

/* messages.c */

PyObject *sbpy_pool_messages(PyObject *pool, PyObject *args, PyObject *keywords);

/* pool.c */

PyObject *sbpy_pool_receive(PyObject *pool, PyObject *queue, PyObject *timeout);

/* leases.c */

/* As sbpy_lease_new(), for several. */
PyObject *sbpy_lease_list(struct sbpy_member *member, struct slotbag_lease slots[], size_t n);

/* lease_io.c */

PyObject *sbpy_lease_read(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count);
PyObject *sbpy_lease_write(struct sbpy_lease *self, PyObject *const *args, Py_ssize_t count);

/* postgres.c */

PyObject *sbpy_postgres_options(struct sbpy_lease *self, PyObject *args);
PyObject *sbpy_postgres_reset(struct sbpy_lease *self, PyObject *unused);
PyObject *sbpy_postgres_tell(PyObject *module, PyObject *args);

/* view.c */

bool sbpy_views_load(void);
PyObject *sbpy_view_new(struct sbpy_lease *lease, size_t length);
void sbpy_window_drop(struct sb_window *window);
static inline bool sbpy_has_views(const struct sbpy_lease *lease)
{
    return lease->window && lease->window->users > 1;
}
/* Whether the end of the lease must first look after its views, or what they have written. */
static inline bool sbpy_window_matters(const struct sbpy_lease *lease)
{
    return sbpy_has_views(lease) || (lease->window && lease->window->is_detached);
}
/* Leaves the lease's views with a copy, so that its buffer may go to another holder at once. */
int sbpy_detach_views(struct sbpy_lease *lease);
/* Whether no other thread can be writing to a view. */
bool sbpy_is_only_thread(void);
PyObject *sbpy_before_fork(PyObject *module, PyObject *unused);
PyObject *sbpy_after_fork_in_parent(PyObject *module, PyObject *unused);
PyObject *sbpy_after_fork_in_child(PyObject *module, PyObject *unused);

/* request.c */

extern struct sbpy_type sbpy_ready_list_type;

PyObject *sbpy_lease_request_room(struct sbpy_lease *self, PyObject *names);

/* `queue` is -1 to borrow. */
PyObject *sbpy_request_new(struct sbpy_member *member, size_t n, int queue);

#endif
