/*
 * Ending a pool's connections. A slot stays out of use until the server has closed its old
 * connection, so that the server never counts more than the pool has slots. The ledger says which
 * connections are open, so this holds from one daemon to the next.
 */
#ifndef SB_KIND_CONNECTION_CLOSE_H
#define SB_KIND_CONNECTION_CLOSE_H

#include "daemon/os/half_close.h"
#include "daemon/pool/lifecycle.h"

/* Records the slot's new connection in the ledger. */
int connection_record(struct lifecycle *life, uint32_t index, const struct connection_id *id,
                      struct sb_error *error);

/* The chore of STAGE_DESTROYING. */
enum chore_result connection_close(struct lifecycle *life, uint32_t index);
void connection_close_cancel(struct lifecycle *life, uint32_t index);

/* At the daemon's exit, with no chore under way. Waits a moment for the server. */
void connections_close_idle(struct lifecycle *life);

#endif
