/*
 * A temporary pool is destroyed when it has no member and no hold.
 *
 * A hold is a read lock on a descriptor of the segment, so the kernel keeps it for as long as any
 * process has that descriptor open or mapped, with a daemon or without. Members map the segment
 * through one, and so a forked child has a hold before it has joined. A creator's hold counts
 * only until the first member joins. The shell's `create` ends at once, so it takes no hold, and
 * the record says instead that the pool waits for its first member.
 */
#ifndef SB_POOL_TEMPORARY_H
#define SB_POOL_TEMPORARY_H

#include "daemon/pool/pool.h"

/* Each is the byte that is locked. */
enum hold {
    HOLD_OF_USER,
    HOLD_OF_CREATOR,
};

/* Gives a new descriptor of an open pool's segment, which has the hold. */
int temporary_hold(struct pool *pool, enum hold hold, struct sb_error *error);
/* Keeps a pool that has never had a member until it has had one. */
int temporary_await_member(struct pool *pool, struct sb_error *error);
/* Whether it is so kept. */
bool temporary_awaits_member(const struct pool *pool);

/* For a pool that may have lost its last member. It is destroyed later, never within this call. */
void temporary_watch(struct pool *pool);
/* True if it has begun to destroy the pool, which may have been freed. */
bool temporary_end_if_unused(struct pool *pool);

/*
 * Comes before a request that would let a process into the pool, which may be freed here.
 * SB_TRY_AGAIN while the last users are dying, so that a new run never meets what they left.
 */
int temporary_before_entry(struct pool *pool, const struct sb_control_request *request,
                           bool would_create, struct sb_error *error);

#endif
