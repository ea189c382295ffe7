/*
 * What a job's keeper writes in the segment about its job, for the history. It costs the job no
 * message, and is still there if the daemon was down. Nothing else depends on it.
 *
 * The daemon takes who and what from the join, and bounds all of this by its own clock. Times are
 * by the wall clock, which no time namespace shifts.
 */
#ifndef SB_COMMON_JOB_NOTE_H
#define SB_COMMON_JOB_NOTE_H

#include <stdatomic.h>
#include <stdint.h>

#define SB_NOTED_SLOTS 16u

enum sb_job_stage {
    SB_JOB_ASKED,
    SB_JOB_HOLDS,
    SB_JOB_RETURNED,
    SB_JOB_TIMED_OUT, /* with no slots */
};

/* Why a job could not start. The history stores these numbers: only append. */
enum sb_job_failure {
    SB_JOB_FAILURE_UNKNOWN,
    SB_JOB_COMMAND_NOT_FOUND,
    SB_JOB_COMMAND_NOT_RUNNABLE,
    SB_JOB_REQUEST_IMPOSSIBLE,
    SB_JOB_VALUES_NOT_ALLOWED,
    SB_JOB_BLOCKED_BY_OUTER_JOB,
    SB_JOB_TOO_MANY_WAITERS,
    SB_JOB_NO_JOBSERVER,
    SB_JOB_SYSTEM_ERROR,
    SB_JOB_FAILURES,
};

struct sb_job_note {
    _Atomic uint32_t incarnation; /* of the member that wrote it */
    _Atomic uint32_t stage;       /* written after the fields that it makes valid */
    int64_t wait_ended_ns;
    int64_t changed_ns;   /* when `slots` last changed */
    double slot_seconds;  /* up to then */
    uint32_t slots;       /* held now; or, once it has returned them, at its end */
    uint32_t most_slots;  /* the two differ only for a jobserver */
    uint32_t has_status;  /* the command has ended, although its leftovers may not have */
    int32_t status;       /* as from wait(2) */
    uint32_t first_slots; /* how many it had at its start, of which these are the first: */
    uint32_t indexes[SB_NOTED_SLOTS];
    uint32_t failure; /* an sb_job_failure */
    uint32_t unused[2];
};

_Static_assert(sizeof(struct sb_job_note) == 128, "layout changed");

#endif
