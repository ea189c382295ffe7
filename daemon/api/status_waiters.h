/* The part of a pool's report that says who waits, and why idle slots are not theirs. */
#ifndef SB_API_STATUS_WAITERS_H
#define SB_API_STATUS_WAITERS_H

#include "daemon/api/entry_sink.h"
#include "daemon/pool/pool.h"

/* For an open pool. It also counts the slots that are free, set aside or drained. */
void status_put_waiters(struct entry_sink *out, struct pool *pool, struct sb_report_pool *totals);

void status_put_unavailable(struct entry_sink *out, const struct pool *pool,
                            const struct sb_report_unavailable *slot);

#endif
