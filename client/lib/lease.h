/* Turning a granted word into a lease. */
#ifndef SB_LIB_LEASE_H
#define SB_LIB_LEASE_H

#include "client/lib/handle.h"

_Static_assert(SB_FRESH >> SB_LEASE_FLAGS_SHIFT == SLOTBAG_FRESH, "news are the lease's flags");
_Static_assert(SB_OWNER_DIED >> SB_LEASE_FLAGS_SHIFT == SLOTBAG_OWNER_DIED,
               "news are the lease's flags");
_Static_assert(SB_REDELIVERED >> SB_LEASE_FLAGS_SHIFT == SLOTBAG_REDELIVERED,
               "news are the lease's flags");
_Static_assert(sizeof(void *) != 8 || sizeof(struct slotbag_lease) == 80, "part of the ABI");

/* Relaxed: the caller has acquired the fast limit (L), which publishes both fields. */
static inline char *sb_slot_data(struct slotbag *pool, uint32_t index)
{
    return (char *)(atomic_load_explicit(&pool->data, memory_order_relaxed) + index * pool->stride);
}

static inline uint64_t sb_key(struct slotbag *pool)
{
    return atomic_load_explicit(&pool->key, memory_order_relaxed);
}

static inline void sb_fill_lease(struct slotbag *pool, struct sb_grant grant,
                                 struct slotbag_lease *lease)
{
    char *data = sb_slot_data(pool, grant.index);
    size_t size = pool->size;
    lease->private_words[SB_LEASE_KEY] = sb_key(pool);
    lease->private_words[SB_LEASE_WORD] = grant.word;
    lease->data = size ? data : NULL;
    lease->size = size;
    lease->value = size ? NULL : data;
    lease->fd = -1;
    lease->index = grant.index;
    lease->flags = (uint32_t)(grant.lease_flags >> SB_LEASE_FLAGS_SHIFT);
}

/* Whether this membership granted the lease. Only the slot's word says if it is still held. */
static inline bool sb_lease_is_ours(struct slotbag *pool, const struct slotbag_lease *lease)
{
    return lease->index < atomic_load_explicit(&pool->fast_limit, memory_order_acquire) && /* (L) */
           lease->private_words[SB_LEASE_KEY] == sb_key(pool);
}

/*
 * Fills in a lease for a slot claimed by a slow path. On failure the slot goes back; -EAGAIN says
 * that it was unfit, and that another may do.
 */
int sb_accept_grant(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                    struct slotbag_lease *lease);

/* Ends a slotbag_local lease whose thread is ending, perhaps in the middle of using it. */
void sb_end_with_thread(struct slotbag *pool, const struct slotbag_lease *lease);

/* Explains why a lease is not the caller's, and gives -ESTALE. */
int sb_stale(struct slotbag *pool, const struct slotbag_lease *lease);

#endif
