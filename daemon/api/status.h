/* Writes the report that common/report.h describes. It changes no slot, member or pool. */
#ifndef SB_API_STATUS_H
#define SB_API_STATUS_H

#include <stdio.h>

#include "daemon/api/entry_sink.h"
#include "daemon/pool/pool.h"

struct viewer {
    const struct peer *peer;
    const struct pool *only; /* which the peer may see; NULL for all such */
    bool gets_all_counts;    /* metrics of the other pools too, with no process's name */
    bool wants_jobs;
};

bool status_is_visible(const struct viewer *viewer, const struct pool *pool);

/* False if it ran out of memory. */
bool status_write(FILE *file, const struct viewer *viewer);

/* Gives a descriptor of what `write` wrote. */
int status_file(bool (*write)(FILE *file, const struct viewer *viewer), const struct viewer *viewer,
                struct sb_error *error);

void status_walk(struct entry_sink *out, struct pool *pool);
/* Such as "held by a (pid 1) for 2.0m, b (pid 2) for 1.5s": the oldest leases. Or "". */
void status_name_holders(struct pool *pool, struct sb_error *words);
struct sb_report_member status_describe_member(struct member *member);

#endif
