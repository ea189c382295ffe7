/*
 * Cancelling a job. The daemon writes the order into the job's entry in the member table, which
 * only it can write, and which the job reads through the descriptor of its lock.
 *
 * The job then ends itself: its keeper does that, or its wrapper if the keeper is dead. Others only
 * wake and continue those two, unless both are dead or the time of grace is over. The daemon does
 * so if it may signal the job's user, and otherwise `slotbag cancel` does. A job whose daemon is
 * another user's also looks for the order unasked.
 */
#ifndef SB_COMMON_JOB_CANCEL_H
#define SB_COMMON_JOB_CANCEL_H

#include "common/job_tree.h"

#define SB_MEMBER_ENTRY_SIZE 256

/* The last part of a member's entry. */
struct sb_cancellation {
    uint32_t is_cancelled;
    uint32_t uid;      /* of whoever asked */
    uint32_t grace_ms; /* from SIGTERM to SIGKILL */
    uint32_t unused;
    int64_t force_ns; /* when that time ends, by the daemon's clock */
};

/* A process is known by its PID and its start. The PID is 0 if there is none. */
struct sb_job_processes {
    struct sb_descendant keeper;
    struct sb_descendant wrapper;
    struct sb_descendant command;
    struct sb_job_search search;
};

/*
 * Signals only processes that the search's user could or, `as_root`, any descendant. A mark never
 * counts in another user's process, since a job may claim any mark. False if it reached none.
 */
bool sb_job_cancel(const struct sb_job_processes *job, bool by_force, bool as_root);

#endif
