/*
 * Who listens to the pools' events: the log, the death history and the tracing probes. Each death
 * gets one line, in the log and in the pool's history: who, how, and what it held.
 */
#ifndef SB_API_EVENTS_H
#define SB_API_EVENTS_H

#include "daemon/pool/pool.h"

struct death {
    int64_t at_ns;
    uint32_t pid;
    uint32_t reclaimed;
    uint32_t uid;
    char label[SB_NAME_SIZE];
    char comm[SB_COMM_SIZE];
    char description[224];
};

void events_listen(void);

/*
 * The pool counts each reclaim as it happens, and the daemon then puts it down to a cause. This
 * puts down to "unknown" those that it has missed, so that the causes always add up to the count.
 */
void reclaims_account_for_rest(struct pool *pool);

/* 0 is the latest. NULL beyond those that are kept. */
const struct death *death_history_get(const struct pool *pool, uint32_t back);

#endif
