/*
 * Sending answers. A descriptor that is sent and never read counts against the daemon's own
 * limit, so each client may have only a few such answers outstanding.
 */
#ifndef SB_API_ANSWER_H
#define SB_API_ANSWER_H

#include "common/control.h"
#include "daemon/api/access.h"

/* Takes over the peer's socket. fds may be NULL. */
void answer_send(const struct peer *peer, struct sb_control_reply *reply,
                 const int fds[SB_MAX_FDS]);

/* True if the peer must read its earlier answers before it gets more descriptors. */
bool answers_are_unread(const struct peer *peer);

#endif
