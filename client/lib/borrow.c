/* Borrowing and returning: the thread's recent slot, then the hints, then acquire.c. */
#include <errno.h>
#include <sched.h>

#include "client/lib/acquire.h"
#include "client/lib/ending.h"
#include "shm/hint.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define SLOW_PATH __attribute__((noinline))
#define FAST_TURNOVER_GRANTS 16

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

/* The next slot down the stack, if this member holds this one and that may be free; or SB_NONE. */
static inline uint32_t slot_below(struct slotbag *pool, uint32_t index)
{
    const struct sb_slot *slot = &pool->slots[index];
    /* Relaxed: both are only hints. */
    uint32_t below = atomic_load_explicit(&slot->order, memory_order_relaxed);
    struct sb_word word = sb_word_decode(atomic_load_explicit(&slot->word, memory_order_relaxed));
    bool held = word.state == SB_HELD && word.owner == pool->member;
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
    return sb_word_decode(word).state == SB_FREE &&
           sb_slot_claim(bag, index, word, pool->member, grant);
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
    uint32_t generation = (uint32_t)sb_read_word(&handle->bag, recent->slot).generation;
    return generation - recent->generation > FAST_TURNOVER_GRANTS;
}

static int borrow_one(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease,
                      const struct sb_interrupt *interrupt)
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
        rc = sb_acquire(pool, 1, SB_NONE, timeout_ms, lease, interrupt);
    if (rc == 0)
        *recent = (struct recent){
            lease->index, (uint32_t)sb_word_decode(lease->private_words[SB_LEASE_WORD]).generation};
    return rc;
}

int sb_borrow_many(struct slotbag *pool, size_t n, int timeout_ms, struct slotbag_lease leases[],
                   const struct sb_interrupt *interrupt)
{
    if (!pool || !leases)
        return null_argument("slotbag_borrow");
    int rc = sb_check_borrow(pool, n, timeout_ms);
    if (rc < 0)
        return rc;
    return n == 1 ? borrow_one(pool, timeout_ms, leases, interrupt)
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
