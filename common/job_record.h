/*
 * What the daemon knows of one `slotbag run` job. It is stored like this, and sent like this.
 *
 * A job has a record each time that it changes, and each is complete. So one that is lost spoils no
 * other, and the reader takes the best of those that have the same id.
 */
#ifndef SB_COMMON_JOB_RECORD_H
#define SB_COMMON_JOB_RECORD_H

#include <stdbool.h>

#include "common/error.h"
#include "common/limits.h"
#include "common/settings.h"

#define SB_JOB_MAGIC UINT32_C(0x016a00b5) /* the 01 is the format */
#define SB_MAX_JOB_VALUES 16384u          /* bytes; any further values are left out */

/* These numbers are stored: only append. */
enum sb_job_state {
    SB_JOB_IS_WAITING,
    SB_JOB_IS_RUNNING,
    /* No end was recorded. The reader concludes these two, which are never stored. */
    SB_JOB_WAS_CUT_OFF, /* by a reboot */
    SB_JOB_WAS_LOST,
    /* The rest are final. */
    SB_JOB_HAS_EXITED,
    SB_JOB_WAS_KILLED,
    SB_JOB_WAS_CANCELLED,
    SB_JOB_WAS_ABANDONED,
    SB_JOB_HAS_TIMED_OUT,
    SB_JOB_WAS_REFUSED,
    SB_JOB_LEFT_THE_LINE,
    SB_JOB_LOST_ITS_KEEPER, /* and with it, the command's status */
    SB_JOB_LOST_ITS_POOL,
    SB_JOB_PASSED_HOST_TIMEOUT,
    SB_JOB_STATES,
};

#define SB_JOB_HAS_STATUS 0x1u
#define SB_JOB_COMMAND_IS_CUT 0x2u
#define SB_JOB_END_IS_ESTIMATED 0x4u /* it is when the job was last known to be there */

struct sb_job_record {
    uint32_t magic;
    uint32_t checksum; /* of all that follows it */
    uint32_t size;     /* with its text; a multiple of 8 */
    uint32_t state;
    /* By the wall clock. */
    int64_t asked_ns;   /* with the incarnation, the job's id */
    int64_t started_ns; /* 0 if it has had no slots */
    int64_t until_ns;   /* its end; until then, when this was brought up to date */
    int64_t written_ns;
    double slot_seconds;
    uint32_t incarnation;
    uint32_t boot; /* a hash of the boot id */
    uint32_t flags;
    uint32_t uid;
    uint32_t pid;
    uint32_t slots; /* the most that it held at once */
    union {
        int32_t status;   /* as from wait(2) */
        uint32_t failure; /* with SB_JOB_WAS_REFUSED, an sb_job_failure */
    };
    uint32_t cancelled_by;
    /* Who could see the pool when the job asked. */
    uint32_t pool_uid;
    uint32_t pool_gid;
    uint32_t pool_mode;
    uint32_t command_length;
    uint32_t values_length;
    uint32_t run_dir; /* a hash that changes when the run directory is made anew */
    char pool[SB_NAME_SIZE];
    char user[SB_USER_NAME_SIZE]; /* "" if it was not known */
    char label[SB_NAME_SIZE];     /* "" unless it was given one */
    char text[];                  /* the command's words and then the values, each with its NUL */
};

#define SB_MAX_JOB_RECORD (sizeof(struct sb_job_record) + SB_MAX_COMMAND + SB_MAX_JOB_VALUES + 8)

_Static_assert(sizeof(struct sb_job_record) == 304, "the history's format changed");

static inline bool sb_job_is_final(const struct sb_job_record *job)
{
    return job->state >= SB_JOB_HAS_EXITED;
}

static inline const char *sb_job_values(const struct sb_job_record *job)
{
    return job->text + job->command_length;
}

/* The answer to a history request: this, then `record_bytes` of records, then users to its end. */
struct sb_history_head {
    uint64_t record_bytes;
    uint64_t knows_pool;     /* the one that was named exists, and the reader may see it */
    struct sb_error trouble; /* why jobs may be missing, or "" */
};

/* For records that were written before their user's name was known. */
struct sb_history_user {
    uint32_t uid;
    char name[SB_USER_NAME_SIZE];
};

_Static_assert(sizeof(struct sb_history_head) % 8 == 0, "records follow it");

#endif
