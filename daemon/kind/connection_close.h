/*
 * Ending a pool's connections. A slot stays out of use until the server has closed its old
 * connection, so that the server never counts more than the pool has slots. The journal says which
 * connections are open, so this holds from one daemon to the next.
 */
#ifndef SB_KIND_CONNECTION_CLOSE_H
#define SB_KIND_CONNECTION_CLOSE_H

#include "daemon/kind/ops.h"
#include "daemon/os/half_close.h"

/* Records the slot's new connection in the journal. */
int connection_record(struct kind_context *context, uint32_t index, const struct connection_id *id,
                      struct sb_error *error);

/* Carries out SLOT_OP_DESTROY. */
enum slot_op_result connection_close(struct kind_context *context, uint32_t index, bool revoked);
void connection_close_cancel(struct kind_context *context, uint32_t index);

/* For the daemon's exit, with no operation under way. Waits a moment for the server. */
void connections_close_idle(struct kind_context *context);

#endif
