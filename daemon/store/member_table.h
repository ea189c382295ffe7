/* What the daemon stores of each member, so that its successor can watch the same processes. */
#ifndef SB_STORE_MEMBER_TABLE_H
#define SB_STORE_MEMBER_TABLE_H

#include "common/job_cancel.h"
#include "common/settings.h"
#include "daemon/os/process.h"

#define MEMBER_IS_JOB 0x1u
/* Its lock is on a file that was removed, so only its exit counts. */
#define MEMBER_LOCK_LOST 0x2u
#define MEMBER_HAS_OWN_LABEL 0x4u /* a job's label is otherwise the start of its command */
#define MEMBER_WAS_KILLED 0x8u    /* by the daemon */
#define MEMBER_WAS_CUT_OFF 0x10u  /* and that was for host_timeout */

/* NAME.members has one of these for each index. Its Nth byte is also the Nth member's lock. */
struct member_entry {
    uint32_t incarnation; /* 0 if vacant */
    uint32_t flags;
    uint64_t pid_namespace; /* the daemon's, in which the identities hold */
    uint64_t time_namespace;
    struct identity process; /* of a job, its keeper */
    struct identity command; /* of a job */
    uint32_t has_command;
    uint32_t uid;
    char label[SB_NAME_SIZE];
    uint64_t job_mark;          /* 0 if a job's leftovers cannot be found by one, or do not count */
    uint32_t wanted_slots;      /* 0 if it has not said */
    char program[SB_COMM_SIZE]; /* the name of a job's command; "" if a 0.1.0 daemon admitted it */
    char unused[28];
    struct sb_cancellation cancellation; /* last: a job reads it through its lock's descriptor */
};

_Static_assert(sizeof(struct member_entry) == 256, "within one page, so a kill cannot tear it");

bool member_table_read(int member_table, uint32_t member, struct member_entry *entry);
int member_table_write(int member_table, uint32_t member, const struct member_entry *entry,
                       struct sb_error *error);

/* Gives a descriptor that holds the member's lock, to be passed to it. */
int member_table_take_lock(int member_table, const char *name, uint32_t member,
                           struct sb_error *error);
bool member_table_lock_is_held(int member_table, uint32_t member);
bool member_table_has_locks(int member_table);

#endif
