/* Letting a process into a pool. */
#ifndef SB_POOL_JOIN_H
#define SB_POOL_JOIN_H

#include "daemon/pool/pool.h"

/* For an open pool. Gives the descriptor of the new member's lock. */
int pool_join(struct pool *pool, const struct peer *peer, const struct sb_control_request *request,
              struct member **joined, struct sb_error *error);

/* Makes the peer the job's command, unless it has one. */
int pool_attach_command(struct member *job, const struct peer *peer, struct sb_error *error);

#endif
