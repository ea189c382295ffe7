/* Who is asking, and what they may do. */
#ifndef SB_API_ACCESS_H
#define SB_API_ACCESS_H

#include "daemon/pool/pool.h"

#define MAY_SEE 04u
#define MAY_USE 06u

int peer_identify(int socket, struct peer *peer);

/* The daemon's own user, or root: they may use every pool. */
bool peer_owns_daemon(const struct peer *peer);
bool peer_shares_pid_namespace(const struct peer *peer);
bool peer_may(const struct peer *peer, const struct pool *pool, unsigned wanted);
/* The same, for a pool as it once was. May run in any thread. */
bool peer_has_access(const struct peer *peer, uid_t owner, gid_t group, uint64_t mode,
                     unsigned wanted);
/* SB_TRY_AGAIN while the peer's name, which a message or the log is to have, is being looked up. */
int peer_await_name(const struct peer *peer, struct sb_error *error);

/* Whether joining the pool's group would let the peer use it. */
bool peer_lacks_only_group(const struct peer *peer, const struct pool *pool);
/* Gives -EACCES, and names the group if that is all that the peer lacks; or SB_TRY_AGAIN. */
int peer_refuse(const struct peer *peer, const struct pool *pool, struct sb_error *error);
/* 0 if the peer may create, change and destroy pools, and so make the daemon run commands. */
int peer_check_manager(const struct peer *peer, struct sb_error *error);

#define LOOK_UP_NS (5 * SB_SECOND)

/* Makes the numbers of `user` and `group` their ids. May block, and may run in any thread. */
int access_look_up(struct sb_settings *settings, struct sb_error *error);
bool access_has_only_numbers(const struct sb_settings *settings); /* then it does not block */

#endif
