/* Fetching and walking a daemon's report. */
#ifndef SB_CLI_REPORT_H
#define SB_CLI_REPORT_H

#include "client/lib/internal.h"
#include "common/report.h"

struct report {
    struct sb_run_dir run_dir;
    const struct sb_report_daemon *daemon;
    const char *start;
    const char *end;
};

/* One pool's part of a report. Start from zeroes. */
struct pool_report {
    const struct sb_report_pool *pool;
    const char *start;
    const char *end;
    const struct sb_report_member *members[SB_MAX_MEMBERS];
};

int report_fetch(const struct sb_call *call, struct report *report, struct sb_error *error);
void report_free(struct report *report);

struct query {
    enum sb_op op;    /* but for SB_OP_STATUS, a report has only its bytes, from `start` to `end` */
    const char *pool; /* or NULL for all */
    int timeout_ms;
    bool with_jobs;
    bool never_start;
};

/* The user's daemon's, then the system's if one is listening. */
struct reports {
    struct report each[2];
    size_t count;
    struct sb_error system_outage; /* why the system's daemon, if there is one, gave none */
};

/* Even when it fails for the user's daemon, it gives what the system's said. */
int reports_fetch(const struct query *query, struct reports *reports, struct sb_error *error);
/* Says so if the system's daemon is down, and exits if that leaves no report. */
struct reports reports_fetch_or_die(const struct query *query);
void reports_free(struct reports *reports);

bool report_next_pool(const struct report *report, struct pool_report *part);

/* The body of the next entry of this type after `body`, or the first if that is NULL. */
const void *report_next(const struct pool_report *part, enum sb_entry_type type, const void *body);

/* Such as "count" or "4K buffers". */
struct kind_text {
    char text[40];
};
struct kind_text report_kind(const struct sb_report_pool *pool);

/* Never NULL, even for a number that a member has corrupted. */
const struct sb_report_member *report_member(const struct pool_report *part, uint32_t member);

/* A label that begins with the process's name, as a job's command does, is shown in its place. */
struct member_title {
    const char *name;
    const char *label; /* to follow the name, or "" */
};
struct member_title report_title(const struct sb_report_member *member);

/* The body of the entry straight after this body's, if it is of that type; else NULL. */
const void *report_following(const void *body, enum sb_entry_type type);

/* One lease; or all those of a job that holds many slots without values, such as a build. */
struct holder_row {
    const struct sb_report_holder *holder; /* the oldest */
    uint32_t slots;
};

/* In the order of their slots. The caller frees them. */
struct holder_row *report_holder_rows(const struct pool_report *part, uint32_t *count);

/* Such as ", 16 slots, stopped"; or "". */
struct holder_remarks {
    char text[96];
};
struct holder_remarks report_holder_remarks(const struct pool_report *part, struct holder_row row);

/* Such as ", for 2 slots, not answering"; or "". It has others' text as it is. */
struct waiter_remarks {
    char text[2 * SB_VALUE_SIZE];
};
struct waiter_remarks report_waiter_remarks(const struct sb_report_waiter *waiter);

/* NULL unless the member is a job, and the query was with jobs. */
const struct sb_job_record *report_job(const struct sb_report_member *member);

/* What a pool's slots are if neither free nor held, such as ", 2 set aside, 1 failed"; or "". */
struct other_slots {
    char text[320];
};
struct other_slots report_other_slots(const struct sb_report_pool *pool, const char *separator);

/* Such as "out of touch with etcd: REASON"; "" if all is well. It has others' text as it is. */
struct cluster_trouble {
    char text[sizeof(struct sb_error) + 64];
};
struct cluster_trouble report_cluster_trouble(const struct sb_report_cluster *cluster);

#define PAST_TIMEOUT_TEXT "this host is past host_timeout, and lends nothing until it reaches etcd"

/* Such as "silent for 5.0m" or "this host"; or "". */
struct host_remark {
    char text[48];
};
struct host_remark report_host_remark(const struct sb_report_host *host);

/* What to give `forget-host`: the name if it is the host's alone and safe in a shell, else the id.
 */
struct host_argument {
    char text[SB_HOST_NAME_SIZE];
};
struct host_argument report_host_argument(const struct pool_report *part,
                                          const struct sb_report_host *host);

#endif
