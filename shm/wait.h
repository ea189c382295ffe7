/* A blocking wait: the loop that scan.h describes, with its clock. */
#ifndef SB_SHM_WAIT_H
#define SB_SHM_WAIT_H

#include "shm/probes.h"
#include "shm/scan.h"

#define SB_NEVER INT64_MAX

/*
 * Time namespaces shift the clock, so no time is ever shared: the list is ordered by ticket, and
 * each waiter decides for itself when it is overdue.
 */
struct sb_wait {
    struct sb_scanner scanner;
    struct sb_unanswered unanswered;
    int64_t began_ns;
    int64_t deadline_ns;
    int64_t overdue_ns; /* SB_NEVER once it is */
    int64_t recheck_ns;
    int64_t watch_every_ns; /* set by the caller if it may be the watcher; else 0 */
    int64_t watch_ns;       /* when it is to scan again as the watcher, or SB_NEVER */
    uint32_t signal;        /* the value to sleep on */
    bool goes_first;        /* set by the caller: ahead of all who do not */
    bool expects_long;      /* likewise: it will be overdue, and need not wake up to say so */
    uint32_t loop;          /* likewise, for a pollable request: see loop.h */
    uint64_t early_ticket;  /* one more than what sb_wait_take_ticket() took, or 0 */
    bool has_asked;         /* for the caller: it has told the daemon of this wait */
    bool is_relied_on;      /* a slot that it has found may have been returned without a wake-up */
    bool rechecked;         /* the last scan was a recheck */

    /* These decide how long it sleeps. */
    bool is_job;        /* set by the caller: it has no use for rechecks but to be served */
    bool awaits_answer; /* from a waiter that has offers, which it has woken */
    bool slept_long;    /* this and the next are about its last sleep */
    bool timed_out;
    uint32_t sweeps; /* for the caller: the header's, at the last recheck */

    const char *pool_name; /* this and the facts are for the probes */
    struct sb_wait_facts facts;
};

/* Begins a wait that will join the list later, in the place that it would have had now. */
void sb_wait_take_ticket(struct sb_wait *wait);

/* Joins the wait list. The caller has set `pool_name`, and the scanner but for its cell. */
int sb_wait_enter(struct sb_wait *wait, struct sb_cell_owner who, int timeout_ms, bool in_order);

/* Arms and scans. Gives the result of sb_scan(), or -ETIMEDOUT. */
int sb_wait_scan(struct sb_wait *wait);

/* For a waiter that stays in line, but may not scan again in time. */
void sb_wait_end_watch(struct sb_wait *wait);

/* Every wait that was entered ends here, with 0 or the reason. */
void sb_wait_leave(struct sb_wait *wait, int outcome);

/* Sleeps until a signal or the next timer: 0, or -EINTR. A cancellation point. */
int sb_wait_sleep(struct sb_wait *wait);

/* For a thread that sleeps for several waits. */

/* Prepares the sleep after a scan, and gives its end. It also ends if `signal` is the cell's no
 * more. */
int64_t sb_wait_plan(struct sb_wait *wait);
/* That end at the earliest. */
int64_t sb_wait_next_timer(const struct sb_wait *wait);
/* In place of the timed scans, if an older wait's make them needless. Gives when to call again. */
int64_t sb_wait_follow(struct sb_wait *wait, int64_t now);

#endif
