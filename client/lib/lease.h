/* Turning a granted word into a lease. */
#ifndef SB_LIB_LEASE_H
#define SB_LIB_LEASE_H

#include "client/lib/handle.h"
#include "shm/fan_out.h"

_Static_assert(SB_FRESH >> SB_LEASE_FLAGS_SHIFT == SLOTBAG_FRESH &&
                   SB_OWNER_DIED >> SB_LEASE_FLAGS_SHIFT == SLOTBAG_OWNER_DIED &&
                   SB_REDELIVERED >> SB_LEASE_FLAGS_SHIFT == SLOTBAG_REDELIVERED,
               "a word has the lease's flags in their public order");
_Static_assert(sizeof(void *) != 8 || sizeof(struct slotbag_lease) == 80, "part of the ABI");

static inline void sb_fill_lease(struct slotbag *pool, struct sb_grant grant,
                                 struct slotbag_lease *lease)
{
    uintptr_t data = (uintptr_t)sb_slot_data(pool, grant.index);
    uintptr_t buffer = data & pool->buffer_mask;
    lease->private_words[SB_LEASE_KEY] = sb_key(pool);
    lease->private_words[SB_LEASE_WORD] = grant.word;
    lease->data = (void *)buffer;
    lease->size = pool->size;
    lease->value = (const char *)(data ^ buffer);
    lease->fd = -1;
    lease->index = grant.index;
    lease->flags = (uint32_t)(grant.lease_flags >> SB_LEASE_FLAGS_SHIFT);
    lease->serial = 0;
}

static inline struct sb_grant sb_grant_of(const struct slotbag_lease *lease)
{
    return (struct sb_grant){.word = lease->private_words[SB_LEASE_WORD],
                             .lease_flags = (uint64_t)lease->flags << SB_LEASE_FLAGS_SHIFT &
                                            SB_LEASE_FLAGS_MASK,
                             .index = lease->index};
}

/* The word that one of our leases stands for, which is a slot's or a reference's. */
static inline struct sb_grant sb_held_by(struct slotbag *pool, const struct slotbag_lease *lease)
{
    struct sb_grant grant = sb_grant_of(lease);
    return sb_is_reference_lease(grant.word)
               ? sb_reference_of_lease(&sb_handle_of(pool)->bag, grant, pool->member)
               : grant;
}

/*
 * Fills in a lease for a slot claimed by a slow path. On failure the slot goes back; -EAGAIN says
 * that it was unfit, and that another may do.
 */
int sb_accept_grant(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                    struct slotbag_lease *lease);

/* The same, but on failure the slot is the caller's to deal with. */
int sb_make_lease(struct slotbag *pool, struct sb_grant *grant, int timeout_ms,
                  struct slotbag_lease *lease);

/* Explains why a lease is not the caller's, and gives -ESTALE. */
int sb_stale(struct slotbag *pool, const struct slotbag_lease *lease);

#endif
