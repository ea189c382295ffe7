/* How `slotbag history` prints the jobs that it has chosen, and their totals. */
#ifndef SB_CLI_HISTORY_OUTPUT_H
#define SB_CLI_HISTORY_OUTPUT_H

#include "client/cli/report.h"

struct past_job {
    const struct sb_job_record *record;
    const struct report *report; /* of the daemon that had it */
};

struct history {
    struct past_job *jobs; /* in the order in which they began */
    size_t count;
    /* The totals count only the time between these. */
    int64_t since_ns;
    int64_t until_ns;
};

/* When it got its slots; or, if it never did, when it asked. */
static inline int64_t job_began_ns(const struct sb_job_record *job)
{
    return job->started_ns ? job->started_ns : job->asked_ns;
}

/* The name, or else the number. */
struct user_words {
    char text[SB_USER_NAME_SIZE];
};
struct user_words history_user(const struct past_job *job, uint32_t uid);

void history_print_table(const struct history *history);
void history_print_json(const struct history *history);

#endif
