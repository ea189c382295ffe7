/* What is behind a struct slotbag. */
#ifndef SB_LIB_HANDLE_H
#define SB_LIB_HANDLE_H

#include <pthread.h>
#include <sys/queue.h>

#include "client/lib/request.h"
#include "client/lib/slotbag.h"
#include "shm/scan.h"

#define SB_EXPORT __attribute__((visibility("default")))
#ifndef SB_THREAD_LOCAL
#define SB_THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#endif
#define SB_RECENT_POOLS 32u

/*
 * This process's membership. It has a MADV_WIPEONFORK page to itself, so a forked child finds
 * zeroes: its fast paths fail their bounds check, at no cost to the parent's, and it joins anew.
 */
struct slotbag {
    /* The fast paths serve slots below this, whose data is mapped and which reclaim will read. */
    _Atomic uint32_t fast_limit;
    uint32_t recent; /* this handle's place in each thread's table of recent slots */
    struct sb_slot *slots;
    uint64_t grant_step;
    _Atomic uint64_t key; /* marks this membership's leases; 0 until joined */
    _Atomic uintptr_t data;
    size_t stride;
    size_t size;

    uint32_t member;
    uint32_t incarnation;
    void *lock_page;

    pthread_mutex_t mutex; /* joining, mapping more data, and the fields below */
    _Atomic int64_t next_checkup_ns;
    int64_t next_start_ns;
    int64_t next_loss_check_ns;
    int64_t asked_socket_ns; /* when the socket of the daemon that last had the pool was made */
    struct sb_unanswered suspects;

    uint32_t closures_seen; /* under the fork guard, as the handle's copies of connections are */

    _Atomic uint32_t vain_spins;
    _Atomic int64_t next_yield_ns;
};

struct sb_mapping {
    void *address;
    size_t length;
};

/* What a forked child inherits. It sits just below the membership. */
struct sb_handle {
    struct sb_bag bag;
    struct sb_run_dir run_dir;
    struct sb_control_request join;
    struct sb_membership shape; /* but for its member, which may be an ancestor's */
    uint64_t flags;
    bool goes_first; /* a nested job: those ahead may be waiting for the job that waits for it */
    int lock_fd;     /* open only in a job's wrapper */
    struct sb_guard *guard;
    int guard_fd; /* see daemon/store/guard.h; -1 if the pool has none */
    LIST_HEAD(, sb_local) locals;
    LIST_HEAD(, sb_kept_value) kept_values;
    LIST_HEAD(, sb_copy) copies;
    struct sb_copy **current_copies; /* by index */

    /* A growing pool is mapped again at twice the size. Leases keep the old maps in use. */
    struct sb_mapping data_maps[24];
    uint32_t data_map_count;
};

static inline struct sb_handle *sb_handle_of(struct slotbag *pool)
{
    return (struct sb_handle *)pool - 1;
}

/* slotbag_lease.private_words */
enum {
    SB_LEASE_WORD,
    SB_LEASE_KEY,
};

/* Used as errno is. */
struct sb_error *sb_thread_error(void);
#define sb_last_error (*sb_thread_error())

/* slotbag_open() for the command line: the call may carry flags, and settings to create by. */
int sb_open(const struct sb_call *call, uint64_t flags, struct slotbag **pool,
            struct sb_control_reply *reply);

/* Makes this process a member if, being a forked child, it is not one yet. */
int sb_ensure_joined(struct slotbag *pool, int timeout_ms);

/* Brings a granted slot within the fast paths' limit. */
int sb_cover_slot(struct slotbag *pool, uint32_t index);

/* A request about this membership. */
struct sb_call sb_member_call(struct slotbag *pool, enum sb_op op);

/* 0 or -ESTALE. */
int sb_end_lease(struct slotbag *pool, uint32_t index, uint64_t granted, enum sb_lease_end ending);
/*
 * Ends a lease whose holder was interrupted: a connection is discarded, and a message goes back as
 * after a death. That takes the daemon; without one the message stays held until the process ends.
 */
int sb_give_up(struct slotbag *pool, struct slotbag_lease *lease);
/* Undoes a claim that its caller never saw. */
void sb_put_back(struct slotbag *pool, struct sb_grant grant);

/* Hears of a long wait now and then. Either function may be NULL. */
struct sb_observer {
    void (*on_recheck)(void *context, int64_t waited_ns);
    /* Also after each signal. True ends the wait with -EINTR; false keeps its place in line. */
    bool (*wants_out)(void *context);
    void *context;
};

int sb_borrow_many(struct slotbag *pool, size_t n, int timeout_ms, struct slotbag_lease leases[],
                   const struct sb_observer *observer);
/* slotbag_request_borrow() with a deadline, after which finishing gives -ETIMEDOUT. */
int sb_pollable_borrow(struct slotbag *pool, size_t n, int timeout_ms,
                       struct slotbag_request **request);
int sb_recv(struct slotbag *pool, int queue, int timeout_ms, struct slotbag_lease *lease,
            const struct sb_observer *observer);

void sb_locals_forget(struct sb_handle *handle);

#endif
