/* One line for each death, in the log and in the pool's history: who, how, and what it held. */
#ifndef SB_API_DEATH_LOG_H
#define SB_API_DEATH_LOG_H

#include "daemon/pool/pool.h"

struct death {
    int64_t at_ns;
    uint32_t pid;
    uint32_t reclaimed;
    char comm[SB_COMM_SIZE];
    char description[224];
};

/* Says nothing of a member that closed the pool. */
void death_log_member(struct member *member);
void death_log_thread(struct member *member, uint32_t tid, const struct held_slots *held,
                      enum sb_detector detector);

/* 0 is the latest. NULL beyond those that are kept. */
const struct death *death_log_get(const struct pool *pool, uint32_t back);

#endif
