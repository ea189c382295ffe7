/* The log's one line for each death: who, how, and what it held. */
#ifndef SB_OBITUARY_H
#define SB_OBITUARY_H

#include "daemon/member.h"

/* Says nothing of a member that closed the pool. */
void obituary_for_member(struct member *member);
void obituary_for_thread(struct member *member, uint32_t tid, const struct estate *estate);

#endif
