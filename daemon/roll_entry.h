/* What the daemon stores of each member, so that its successor can watch the same processes. */
#ifndef SB_ROLL_ENTRY_H
#define SB_ROLL_ENTRY_H

#include "daemon/process.h"
#include "shm/settings.h"

#define ROLL_JOB 0x1u
#define ROLL_LOCK_LOST 0x2u /* its lock is on a file that was removed, so only its exit counts */

/* NAME.members has one of these for each index. Its Nth byte is also the Nth member's lock. */
struct roll_entry {
    uint32_t incarnation; /* 0 if vacant */
    uint32_t flags;
    uint64_t pid_namespace; /* the daemon's, in which the identities hold */
    uint64_t time_namespace;
    struct identity process; /* of a job, its keeper */
    struct identity command; /* of a job */
    uint32_t has_command;
    uint32_t uid;
    char label[SB_NAME_SIZE];
    uint64_t job_mark; /* 0 if a job's leftovers cannot be found by one, or do not count */
    char unused[72];
};

_Static_assert(sizeof(struct roll_entry) == 256, "within one page, so a kill cannot tear it");

#endif
