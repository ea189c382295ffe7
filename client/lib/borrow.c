/*
 * The fast paths: borrowing and returning the thread's recent slots, by a plain store if they are
 * biased to it and otherwise by one CAS. The rest is in find.c and ending.c.
 */
#include <errno.h>

#include "client/lib/acquire.h"
#include "client/lib/deadline.h"
#include "client/lib/ending.h"
#include "client/lib/find.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define SLOW_PATH __attribute__((noinline))

static int null_argument(const char *function)
{
    return sb_fail(&sb_last_error, -EINVAL, "%s: the pool or the lease is NULL", function);
}

int sb_borrow_many(struct slotbag *pool, size_t n, int timeout_ms, struct slotbag_lease leases[],
                   const struct sb_interrupt *interrupt)
{
    if (!pool || !leases)
        return null_argument("slotbag_borrow");
    int rc = sb_check_borrow(pool, n, timeout_ms);
    if (rc < 0)
        return rc;
    return n == 1 ? sb_borrow_one(pool, timeout_ms, leases, interrupt)
                  : sb_acquire(pool, (uint32_t)n, SB_NONE, timeout_ms, leases, interrupt);
}

SB_EXPORT int slotbag_borrow_many(struct slotbag *pool, size_t n, int timeout_ms,
                                  struct slotbag_lease leases[])
{
    return sb_borrow_many(pool, n, timeout_ms, leases, NULL);
}

SLOW_PATH static int borrow_slowly(struct slotbag *pool, int timeout_ms,
                                   struct slotbag_lease *lease)
{
    return sb_borrow_many(pool, 1, timeout_ms, lease, NULL);
}

static inline bool borrow_by_cas(struct slotbag *pool, uint32_t index, struct slotbag_lease *lease)
{
    struct sb_grant grant = {.index = index};
    if (!LIKELY(sb_slot_claim_fast(&pool->slots[index].word, pool->grant_step, &grant.word)))
        return false;
    sb_fill_lease(pool, grant, lease);
    return true;
}

SLOW_PATH static int accept_or_borrow(struct slotbag *pool, int timeout_ms,
                                      struct slotbag_lease *lease, struct sb_grant grant)
{
    int rc = sb_accept_grant(pool, grant, timeout_ms, lease);
    return rc == -EAGAIN ? borrow_slowly(pool, timeout_ms, lease) : rc;
}

/* The borrow counts unless the revoker read the seat before it. */
SLOW_PATH static int borrow_revoked(struct slotbag *pool, int timeout_ms,
                                    struct slotbag_lease *lease, struct slotbag_private_bias *bias)
{
    struct sb_grant grant = {.word = slotbag_private_word(bias->seat), .index = bias->lease.index};
    sb_recent_update(pool);
    return sb_bias_settle(pool, bias, grant.word) == grant.word
               ? accept_or_borrow(pool, timeout_ms, lease, grant)
               : borrow_slowly(pool, timeout_ms, lease);
}

/* NOLINTBEGIN(misc-no-recursion): a call with a revoked bias makes no biased step. */

/* The slot that the thread would have taken by CAS may be biased to it. */
SLOW_PATH static int borrow_maybe_biased(struct slotbag *pool, int timeout_ms,
                                         struct slotbag_lease *lease, uint32_t index)
{
    struct slotbag_private_bias *bias = sb_bias_of(pool, index);
    if (!bias || !sb_bias_is_free(bias))
        return borrow_slowly(pool, timeout_ms, lease);
    sb_bias_resume(pool, NULL);
    return slotbag_private_borrow_biased(pool, timeout_ms, lease, bias, bias->seat,
                                         slotbag_private_word(bias->seat));
}

/* A thread that holds its top slot is nearly as quick to get the one below. */
SLOW_PATH static int borrow_below(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease,
                                  uint32_t limit)
{
    uint32_t *top = &sb_recents[pool->recent].slot;
    uint32_t below = sb_slot_below(pool, *top);
    if (below >= limit || !borrow_by_cas(pool, below, lease))
        return borrow_maybe_biased(pool, timeout_ms, lease, below < limit ? below : *top);
    *top = below;
    return 0;
}

/* The fast path of a pool with host_timeout. */
SLOW_PATH static int borrow_checking_deadline(struct slotbag *pool, int timeout_ms,
                                              struct slotbag_lease *lease)
{
    int64_t checked = sb_checked_tick(pool);
    if (!LIKELY(checked))
        return borrow_slowly(pool, timeout_ms, lease);
    struct sb_grant grant = {.index = sb_recents[pool->recent].slot};
    if (!LIKELY(grant.index <
                    atomic_load_explicit(&pool->fast_limit, memory_order_acquire) && /* (L) */
                sb_slot_claim_fast(&pool->slots[grant.index].word, pool->grant_step, &grant.word)))
        return borrow_slowly(pool, timeout_ms, lease);
    if (!LIKELY(sb_tick() == checked))
        return accept_or_borrow(pool, timeout_ms, lease, grant);
    sb_fill_lease(pool, grant, lease);
    return 0;
}

static inline int borrow_unbiased(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease)
{
    /* Acquire (L): pairs with sb_cover_slot(). While it is 0, another thread may be joining. */
    uint32_t limit = atomic_load_explicit(&pool->unchecked_limit, memory_order_acquire);
    if (!LIKELY(limit))
        return borrow_checking_deadline(pool, timeout_ms, lease);
    uint32_t top = sb_recents[pool->recent].slot;
    if (!LIKELY(top < limit))
        return borrow_slowly(pool, timeout_ms, lease);
    return LIKELY(borrow_by_cas(pool, top, lease)) ? 0
                                                   : borrow_below(pool, timeout_ms, lease, limit);
}

SB_EXPORT int slotbag_private_borrow_unbiased(struct slotbag *pool, int timeout_ms,
                                              struct slotbag_lease *lease)
{
    return borrow_unbiased(pool, timeout_ms, lease);
}

SB_EXPORT int slotbag_private_borrow(struct slotbag *pool, int timeout_ms,
                                     struct slotbag_lease *lease,
                                     struct slotbag_private_bias *revoked)
{
    if (revoked)
        return borrow_revoked(pool, timeout_ms, lease, revoked);
    if (!pool || !lease || timeout_ms < -1)
        return borrow_slowly(pool, timeout_ms, lease);
    sb_recent_update(pool);
    return borrow_unbiased(pool, timeout_ms, lease);
}

SB_EXPORT int slotbag_borrow(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease)
{
    return SB_HAS_BIAS ? slotbag_private_try_borrow(pool, timeout_ms, lease)
                       : slotbag_private_borrow(pool, timeout_ms, lease, NULL);
}

SLOW_PATH static int end_lease(struct slotbag *pool, struct slotbag_lease *lease,
                               enum sb_lease_end ending)
{
    if (!pool || !lease)
        return null_argument(ending == SB_END_RETURNED ? "slotbag_return" : "slotbag_discard");
    if (!sb_lease_is_ours(pool, lease) ||
        sb_end_lease(pool, lease->index, lease->private_words[SB_LEASE_WORD], ending) < 0)
        return sb_stale(pool, lease);
    return 0;
}

/* Unless the revoker saw the return, it is made again the slow way. */
SLOW_PATH static int return_revoked(struct slotbag *pool, struct slotbag_lease *lease,
                                    struct slotbag_private_bias *bias)
{
    uint64_t granted = lease->private_words[SB_LEASE_WORD];
    sb_recent_update(pool);
    return sb_bias_settle(pool, bias, granted) == SB_WORD_RETURNED(granted)
               ? 0
               : end_lease(pool, lease, SB_END_RETURNED);
}

/* Relaxed: a hint, which even a stale return may write. */
static inline void push_recent(struct slotbag *pool, uint32_t index)
{
    uint32_t *top = &sb_recents[pool->recent].slot;
    if (LIKELY(index == *top) || sb_rules(&sb_handle_of(pool)->bag) & SB_RULES_FIFO)
        return;
    atomic_store_explicit(&pool->slots[index].order, *top, memory_order_relaxed);
    *top = index;
}

/* The slot may be biased to this thread, or become so now. */
SLOW_PATH static int return_maybe_biased(struct slotbag *pool, struct slotbag_lease *lease)
{
    if (!sb_lease_is_ours(pool, lease))
        return end_lease(pool, lease, SB_END_RETURNED);
    uint64_t granted = lease->private_words[SB_LEASE_WORD];
    push_recent(pool, lease->index);
    struct slotbag_private_bias *bias = sb_bias_of(pool, lease->index);
    if (bias && slotbag_private_is_seated(bias, bias->seat, lease)) {
        sb_bias_resume(pool, bias);
        return slotbag_private_return_biased(pool, lease, bias, bias->seat);
    }
    if (granted & pool->sample_mask) /* its CAS has failed already */
        return end_lease(pool, lease, SB_END_RETURNED);
    if ((bias = sb_bias_try_earn(pool, lease))) {
        sb_fill_lease(pool, (struct sb_grant){.index = lease->index}, &bias->lease);
        sb_bias_resume(pool, bias);
        return 0;
    }
    return sb_slot_return_fast(&pool->slots[lease->index].word, granted)
               ? 0
               : end_lease(pool, lease, SB_END_RETURNED);
}

SB_EXPORT int slotbag_private_return_unbiased(struct slotbag *pool, struct slotbag_lease *lease)
{
    uint32_t index = lease->index;
    uint64_t granted = lease->private_words[SB_LEASE_WORD];
    if (!LIKELY(sb_lease_is_ours(pool, lease) && granted & pool->sample_mask))
        return return_maybe_biased(pool, lease);
    push_recent(pool, index);
    return LIKELY(sb_slot_return_fast(&pool->slots[index].word, granted))
               ? 0
               : return_maybe_biased(pool, lease);
}

SB_EXPORT int slotbag_private_return(struct slotbag *pool, struct slotbag_lease *lease,
                                     struct slotbag_private_bias *revoked)
{
    if (revoked)
        return return_revoked(pool, lease, revoked);
    if (!pool || !lease)
        return end_lease(pool, lease, SB_END_RETURNED);
    sb_recent_update(pool);
    return slotbag_private_return_unbiased(pool, lease);
}

/* NOLINTEND(misc-no-recursion) */

SB_EXPORT int slotbag_return(struct slotbag *pool, struct slotbag_lease *lease)
{
    return SB_HAS_BIAS ? slotbag_private_try_return(pool, lease)
                       : slotbag_private_return(pool, lease, NULL);
}

SB_EXPORT int slotbag_discard(struct slotbag *pool, struct slotbag_lease *lease)
{
    return end_lease(pool, lease, SB_END_DISCARDED);
}
