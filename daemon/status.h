/* Writes the report that shm/report.h describes. */
#ifndef SB_STATUS_H
#define SB_STATUS_H

#include "daemon/member.h"
#include "shm/report.h"

/* Gives a descriptor of the report on `only`, or if that is NULL on all that the peer may see. */
int status_report(const struct peer *peer, struct pool *only, struct sb_error *error);

struct sb_report_member status_describe_member(struct member *member);

#endif
