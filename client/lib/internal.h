/* What the command line and the Python binding may use beyond slotbag.h. None of it is exported. */
#ifndef SB_LIB_INTERNAL_H
#define SB_LIB_INTERNAL_H

#include "client/lib/competition.h"
#include "client/lib/messages.h"
#include "client/lib/slotbag.h"
#include "client/lib/windows.h"
#include "common/cleanup.h"
#include "common/control.h"
#include "common/environment.h"
#include "common/run_dir.h"
#include <sys/socket.h>

/* Control requests. These need no open pool. */

#define SB_CALL_TIMEOUT_MS 10000
#define SB_DESTROY_TIMEOUT_MS 600000 /* for what may have to wait for tokens to be destroyed */

struct sb_call {
    struct sb_run_dir run_dir;
    struct sb_control_request request;
    const struct sb_settings *settings; /* or NULL */
    struct sb_environment environment;  /* to go with the settings; if empty, the present one */
    struct iovec command;               /* in a job's join: its words, each with its NUL */
    int timeout_ms;                     /* 0 for SB_CALL_TIMEOUT_MS */
    bool never_start;                   /* if there is no daemon, fail at once */
    bool interactive; /* a person waits, so a daemon that is down gets only the time to restart */
    void (*on_delay)(const char *cause); /* called once, when the call takes long; or NULL */
    int *
        data_fd; /* where sb_open() leaves the pool's data file, for the caller to close; or NULL */
};

struct sb_answer {
    struct sb_control_reply reply;
    int fds[SB_MAX_FDS]; /* the caller's to close */
    void *lock_page;     /* after a join: the mapping that holds the member's lock */
};

/* Each names the pool and picks the daemon: the one that has it, or the one that should make it. */
int sb_call_existing(struct sb_call *call, enum sb_op op, const char *name, struct sb_error *error);
int sb_call_creating(struct sb_call *call, enum sb_op op, const char *name,
                     const struct sb_settings *settings, struct sb_error *error);

/* Starts the daemon if it may, and tries again if that one dies or is busy. */
int sb_call(const struct sb_call *call, struct sb_answer *answer, struct sb_error *error);

/* Each turns a call that names a pool into that request, for sb_call(). */
void sb_prepare_destroy(struct sb_call *call, bool force);
int sb_prepare_set(struct sb_call *call, const struct sb_settings *settings,
                   struct sb_error *error);

/* A call that names an open pool, and never a later one of its name. */
struct sb_call sb_call_about(struct slotbag *pool, enum sb_op op);
/* What the daemon said when the pool was opened. */
const struct sb_membership *sb_membership_of(struct slotbag *pool);

/* Says that a daemon which no client may start is down, and gives the code back. */
int sb_explain_absence(const struct sb_run_dir *run_dir, int code, struct sb_error *error);

/* False for the system's daemon, a supervised one, and another user's. */
bool sb_may_start_daemon(const struct sb_run_dir *run_dir);
/* Who listens there. Starts nothing. The PID is 0 if it is outside our PID namespace. */
int sb_identify_daemon(const struct sb_run_dir *run_dir, struct ucred *daemon);

/* The public calls, with more arguments. */

/* Lets the caller interrupt a wait. It is asked after each signal and at each recheck. */
struct sb_interrupt {
    bool (*is_requested)(void *context); /* true ends the wait with -EINTR */
    void *context;
};

/* The call may carry flags, and settings by which to create the pool. */
int sb_open(const struct sb_call *call, uint64_t flags, struct slotbag **pool,
            struct sb_control_reply *reply);
int sb_borrow_many(struct slotbag *pool, size_t n, int timeout_ms, struct slotbag_lease leases[],
                   const struct sb_interrupt *interrupt);
int sb_borrow_values(struct slotbag *pool, const char *const values[], size_t n, int timeout_ms,
                     struct slotbag_lease leases[], const struct sb_interrupt *interrupt);
int sb_recv(struct slotbag *pool, int queue, int timeout_ms, struct slotbag_lease *lease,
            const struct sb_interrupt *interrupt);

/* For `slotbag run`. */

uint32_t sb_pool_slot_limit(struct slotbag *pool);
bool sb_pool_is_in_cluster(struct slotbag *pool);
/* Whether n more slots could come only from holders, with or without serving the waiters first. */
bool sb_pool_is_full(struct slotbag *pool, size_t n, bool after_waiters);
/* Whether drains leave too little to lend n slots, even with no holders. If so, it names them. */
bool sb_pool_is_drained_for(struct slotbag *pool, size_t n, struct sb_error *drains);
/* Whether n more slots might come from the rest of its cluster, of which this host has only part.
 */
bool sb_pool_may_get_claims(struct slotbag *pool, size_t n);
/* Whether no slot is free, in a pool where a borrow would then ask the daemon for one. */
bool sb_borrow_would_ask_daemon(struct slotbag *pool);
/*
 * After the timeout, finishing the request gives -ETIMEDOUT. While a request for several is first
 * in line, its thread calls before_answer() each time that others ask whether it is still running.
 */
int sb_job_request(struct slotbag *pool, size_t n, int timeout_ms, void (*before_answer)(void),
                   struct slotbag_request **request);
/*
 * The descriptors of a job's member lock, of its pool's guard, which is -1 if there is none, and of
 * its segment, which is -1 unless the pool is in a cluster.
 */
void sb_job_fds(struct slotbag *pool, int *lock_fd, int *guard_fd, int *segment_fd);
/*
 * Once in a process, which need not be the member. A thread calls end_job() several times a second
 * for as long as the member that the call names uses a slot past its host's deadline.
 */
int sb_job_watch_deadline(int segment_fd, const struct sb_call *member, void (*end_job)(void));
/* After that: whether leases are being ended. */
bool sb_job_is_past_deadline(void);
/* This member's note (common/job_note.h), cleared; or NULL if there is no memory for it. */
struct sb_job_note *sb_job_note(struct slotbag *pool);
/* Ends the job's leases, and marks its member as having left. The caller then unlocks the lock. */
void sb_job_return(struct slotbag *pool, const struct slotbag_lease leases[], size_t n, bool died);

/* For its picks and its user; these are in job_queries.c. Each list of values ends with NULL. */

/* Whether the settings fix the pool's values, as a list or as the indexes of counts. */
bool sb_pool_has_fixed_values(struct slotbag *pool);
/* Applies to all later borrows and requests but slotbag_borrow(). For one handle in a process. */
int sb_restrict_to_values(struct slotbag *pool, const char *const values[]);
/* 0 if there is no limit. */
uint32_t sb_pool_max_per_user(struct slotbag *pool);
uint32_t sb_pool_held_by_user(struct slotbag *pool);
/* The most different values that this handle could get while the leases of these go on. */
uint32_t sb_pool_values_left(struct slotbag *pool, const char *const held[]);

/* For Python. */

/*
 * A request without a descriptor: finish it at once, and again after each call of on_ready(). Any
 * thread may make that call, until the request is closed, and it must not use the library. There
 * may be more such requests than a line holds (sleeper.h). `queue` is -1 to borrow.
 */
int sb_task_request(struct slotbag *pool, size_t n, int queue, void (*on_ready)(void *context),
                    void *context, struct slotbag_request **request);
int sb_task_request_values(struct slotbag *pool, const char *const values[], size_t n,
                           void (*on_ready)(void *context), void *context,
                           struct slotbag_request **request);

/* Gives up a temporary pool that this process has created, and will not open after all. */
void sb_forget_creation(const struct sb_call *call);
/* Ends the requests' thread if it has none. Python warns of a fork beside any other thread. */
void sb_end_idle_sleeper(struct slotbag *pool);
/* Likewise the thread of host_timeout, if no slot is held. */
void sb_end_idle_deadline_thread(struct slotbag *pool);
/* Guesses that a receive, or with queue -1 a borrow, will neither wait nor ask the daemon. */
bool sb_may_succeed_at_once(struct slotbag *pool, int queue, uint32_t likely_slot);
/* Whether this member has any lease, or any ticket that nobody has imported. Reads every word. */
bool sb_holds_any(struct slotbag *pool);
/* -ESTALE for a lease from another handle, or from before a fork. */
int sb_check_lease(struct slotbag *pool, const struct slotbag_lease *lease);
/*
 * Ends a lease whose holder was interrupted: a connection is discarded, and a message goes back as
 * after a death.
 */
int sb_give_up(struct slotbag *pool, struct slotbag_lease *lease);

#endif
