/* Borrowing and returning: the thread's recent slot, then the hints, then acquire.c. */
#include <errno.h>
#include <sched.h>
#include <string.h>

#include "client/lib/acquire.h"
#include "client/lib/connections.h"
#include "client/lib/lease.h"
#include "client/lib/pages.h"
#include "client/lib/revocable.h"
#include "shm/hint.h"
#include "shm/queue.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define SLOW_PATH __attribute__((noinline))
#define BRISK_GRANTS 16

/*
 * For each open pool, the slot that this thread tries first: the top of a stack of those that it
 * has returned, linked through sb_slot.order. Only a hint, so handles may share an entry.
 */
static SB_THREAD_LOCAL struct recent {
    uint32_t slot;
    uint32_t generation; /* at the thread's last slow borrow */
} recents[SB_RECENT_POOLS];

static int null_argument(const char *function)
{
    return sb_fail(&sb_last_error, -EINVAL, "%s: the pool or the lease is NULL", function);
}

int sb_accept_grant(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                    struct slotbag_lease *lease)
{
    bool is_connection = sb_handle_of(pool)->shape.kind == SB_CONNECTION_POOL;
    int rc = sb_cover_slot(pool, grant.index);
    if (rc == 0 && is_connection)
        rc = sb_connection_take(pool, grant, timeout_ms);
    if (rc == 0 && pool->size)
        rc = sb_pages_prepare(pool, &grant);
    const char *own_value = NULL;
    if (rc == 0 && sb_rules(&sb_handle_of(pool)->bag) & SB_RULES_REVOCABLE &&
        !(own_value = sb_value_keep(sb_handle_of(pool), grant, sb_slot_data(pool, grant.index))))
        rc = sb_fail(&sb_last_error, -ENOMEM, "no memory for a token's value");
    if (own_value && !sb_slot_is_held(&sb_handle_of(pool)->bag, grant.index, grant.word))
        rc = -EAGAIN; /* revoked already, so the copy may be of its replacement */
    if (rc == -EAGAIN)
        sb_end_lease(pool, grant.index, grant.word, SB_END_UNFIT);
    else if (rc < 0)
        sb_put_back(pool, grant);
    if (rc < 0)
        return rc;
    sb_fill_lease(pool, grant, lease);
    if (is_connection)
        lease->fd = rc;
    if (own_value)
        lease->value = own_value;
    if (grant.word & SB_MESSAGE) {
        uint64_t length =
            sb_message_info_of(&sb_handle_of(pool)->bag, grant.index, grant.word).length;
        lease->size = length < lease->size ? length : lease->size;
    }
    return 0;
}

/* If this member holds the slot, the one returned before it, where that may be free; else SB_NONE.
 */
static inline uint32_t slot_below(struct slotbag *pool, uint32_t index)
{
    const struct sb_slot *slot = &pool->slots[index];
    /* Relaxed: both are only hints. */
    uint32_t below = atomic_load_explicit(&slot->order, memory_order_relaxed);
    bool held =
        sb_word_is(atomic_load_explicit(&slot->word, memory_order_relaxed), SB_HELD, pool->member);
    return held && sb_hint_is_set(&sb_handle_of(pool)->bag, below) ? below : SB_NONE;
}

static bool claim_recent(struct slotbag *pool, uint32_t index, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (index >= sb_slot_count(bag))
        return false;
    uint32_t below = slot_below(pool, index);
    index = below == SB_NONE ? index : below;
    uint64_t word = atomic_load(sb_word_at(bag, index));
    return sb_word_state(word) == SB_FREE && sb_slot_claim(bag, index, word, pool->member, grant);
}

static bool claim_oldest(struct slotbag *pool, uint32_t recent, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    uint64_t word = 0;
    uint32_t index = sb_hint_find_oldest(bag, recent + 1, &word);
    return index != SB_NONE && sb_slot_claim(bag, index, word, pool->member, grant);
}

static bool claim_free(struct slotbag *pool, uint32_t recent, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (sb_rules(bag) & SB_RULES_FIFO ? claim_oldest(pool, recent, grant)
                                      : claim_recent(pool, recent, grant))
        return true;
    uint64_t word = 0;
    for (uint32_t index = 0; (index = sb_hint_find(bag, &word)) != SB_NONE;)
        if (sb_slot_claim(bag, index, word, pool->member, grant))
            return true;
    return false;
}

/*
 * A pool whose slots turn over this fast is full only because its holders have been preempted.
 * Waiting in line would win a slot from a running thread, which would win it back, and so on at
 * the price of a wake-up each; giving up the processor once lets a holder finish.
 */
static bool should_yield(struct slotbag *pool, const struct recent *recent)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (!recent->generation || recent->slot >= sb_slot_count(&handle->bag) ||
        handle->flags & SLOTBAG_IN_ORDER || !atomic_load(&sb_header(&handle->bag)->patience_ns))
        return false;
    uint64_t word = atomic_load(sb_word_at(&handle->bag, recent->slot));
    return (uint32_t)sb_word_generation(word) - recent->generation > BRISK_GRANTS;
}

static int borrow_one(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease,
                      const struct sb_observer *observer)
{
    struct recent *recent = &recents[pool->recent];
    struct sb_grant grant;
    bool claimed = claim_free(pool, recent->slot, &grant);
    if (!claimed && timeout_ms != 0 && should_yield(pool, recent)) {
        sched_yield();
        claimed = claim_free(pool, recent->slot, &grant);
    }
    if (!claimed && timeout_ms != 0 && sb_spin_for(pool, SB_NONE))
        claimed = claim_free(pool, recent->slot, &grant);
    int rc = claimed ? sb_accept_grant(pool, grant, timeout_ms, lease) : -EAGAIN;
    if (rc == -EAGAIN)
        rc = sb_acquire(pool, 1, SB_NONE, timeout_ms, lease, observer);
    if (rc == 0)
        *recent = (struct recent){
            lease->index, (uint32_t)sb_word_generation(lease->private_words[SB_LEASE_WORD])};
    return rc;
}

int sb_borrow_many(struct slotbag *pool, size_t n, int timeout_ms, struct slotbag_lease leases[],
                   const struct sb_observer *observer)
{
    if (!pool || !leases)
        return null_argument("slotbag_borrow");
    int rc = sb_check_borrow(pool, n, timeout_ms);
    if (rc < 0)
        return rc;
    return n == 1 ? borrow_one(pool, timeout_ms, leases, observer)
                  : sb_acquire(pool, (uint32_t)n, SB_NONE, timeout_ms, leases, observer);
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

static inline bool borrow_fast(struct slotbag *pool, uint32_t index, struct slotbag_lease *lease)
{
    struct sb_grant grant = {.index = index};
    if (!LIKELY(sb_slot_claim_fast(&pool->slots[index].word, pool->grant_step, &grant.word)))
        return false;
    sb_fill_lease(pool, grant, lease);
    return true;
}

/* A thread that holds its top slot is nearly as quick to get the one below. */
SLOW_PATH static int borrow_below(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease,
                                  uint32_t limit)
{
    uint32_t *top = &recents[pool->recent].slot;
    uint32_t below = slot_below(pool, *top);
    if (below >= limit || !borrow_fast(pool, below, lease))
        return borrow_slowly(pool, timeout_ms, lease);
    *top = below;
    return 0;
}

SB_EXPORT int slotbag_borrow(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease)
{
    if (!LIKELY(pool) || !LIKELY(lease) || !LIKELY(timeout_ms >= -1))
        return borrow_slowly(pool, timeout_ms, lease);
    /* Acquire (L): pairs with sb_cover_slot(). While it is 0, another thread may be joining. */
    uint32_t limit = atomic_load_explicit(&pool->fast_limit, memory_order_acquire);
    if (!LIKELY(limit))
        return borrow_slowly(pool, timeout_ms, lease);
    uint32_t top = recents[pool->recent].slot;
    if (!LIKELY(top < limit))
        return borrow_slowly(pool, timeout_ms, lease);
    return LIKELY(borrow_fast(pool, top, lease)) ? 0 : borrow_below(pool, timeout_ms, lease, limit);
}

int sb_stale(struct slotbag *pool, const struct slotbag_lease *lease)
{
    return sb_fail(&sb_last_error, -ESTALE, "pool '%s': %s", sb_handle_of(pool)->join.name,
                   sb_lease_is_ours(pool, lease)
                       ? "this lease has ended already, or was revoked"
                       : "this lease is from another pool or handle, or from before a fork");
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

/* Relaxed: a hint, which even a stale return may write. */
static void push_recent(struct slotbag *pool, uint32_t *top, uint32_t index)
{
    if (sb_rules(&sb_handle_of(pool)->bag) & SB_RULES_FIFO)
        return;
    atomic_store_explicit(&pool->slots[index].order, *top, memory_order_relaxed);
    *top = index;
}

SB_EXPORT int slotbag_return(struct slotbag *pool, struct slotbag_lease *lease)
{
    if (!LIKELY(pool && lease && sb_lease_is_ours(pool, lease)))
        return end_lease(pool, lease, SB_END_RETURNED);
    uint32_t index = lease->index;
    uint32_t *top = &recents[pool->recent].slot;
    if (!LIKELY(index == *top))
        push_recent(pool, top, index);
    if (LIKELY(sb_slot_return_fast(&pool->slots[index].word, lease->private_words[SB_LEASE_WORD])))
        return 0;
    return end_lease(pool, lease, SB_END_RETURNED);
}

SB_EXPORT int slotbag_discard(struct slotbag *pool, struct slotbag_lease *lease)
{
    return end_lease(pool, lease, SB_END_DISCARDED);
}
