/* Finding the pool that a command names, or the one that a mistyped name was meant for. */
#ifndef SB_CLI_FIND_POOL_H
#define SB_CLI_FIND_POOL_H

#include "client/lib/internal.h"
#include "common/text.h"

/* Among the pools that running daemons show to this user. */
struct sb_guess cli_guess_pool(const char *typed);
/* A call about a pool that exists. Exits if there is none. */
struct sb_call cli_call_for(const char *pool, enum sb_op op);

#endif
