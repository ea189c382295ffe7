/*
 * Cancelling a job. The daemon writes the order into the job's entry in the member table, which
 * only it can write, and which the job reads through the descriptor of its lock.
 */
#ifndef SB_COMMON_JOB_CANCEL_H
#define SB_COMMON_JOB_CANCEL_H

#include <stdint.h>

#define SB_MEMBER_ENTRY_SIZE 256

/* The last part of a member's entry. */
struct sb_cancellation {
    uint32_t is_cancelled;
    uint32_t uid;      /* of whoever asked */
    uint32_t grace_ms; /* from SIGTERM to SIGKILL */
    uint32_t unused;
    int64_t force_ns; /* when that time ends, by the daemon's clock */
};

#endif
