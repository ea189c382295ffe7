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
    bool has_asked;         /* for the caller: it has told the daemon of this wait */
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

/* Joins the wait list. The caller has set `pool_name`, and the scanner but for its cell. */
int sb_wait_enter(struct sb_wait *wait, struct sb_cell_owner who, int timeout_ms, bool in_order);

/* Arms and scans. Gives the result of sb_scan(), or -ETIMEDOUT. */
int sb_wait_scan(struct sb_wait *wait);

/* Every wait that was entered ends here, with 0 or the reason. */
void sb_wait_leave(struct sb_wait *wait, int outcome);

/* Sleeps until a signal or the next timer: 0, or -EINTR. A cancellation point. */
int sb_wait_sleep(struct sb_wait *wait);

#endif
