/* One line for each death, in the log and the pool's history: who, how, and what it held. */
#ifndef SB_POOL_DEATH_LOG_H
#define SB_POOL_DEATH_LOG_H

#include "daemon/pool/member.h"

struct phrase {
    char text[400];
};

/* How the log names a member. */
struct phrase obituary_name(const struct member *member);

/* Says nothing of a member that closed the pool. */
void obituary_for_member(struct member *member);
void obituary_for_thread(struct member *member, uint32_t tid, const struct estate *estate,
                         enum sb_detector detector);

#endif
