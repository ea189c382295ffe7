#include "client/lib/find.h"

#include <errno.h>
#include <sched.h>

#include "client/lib/acquire.h"
#include "client/lib/deadline.h"
#include "client/lib/turns.h"
#include "shm/plan.h"
#include "shm/seat.h"

#define FAST_TURNOVER_GRANTS 16

static bool claim_recent(struct slotbag *pool, uint32_t index, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (index >= sb_slot_count(bag))
        return false;
    uint32_t below = sb_slot_below(pool, index);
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

static bool claim_hinted(struct slotbag *pool, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    uint64_t word = 0;
    for (uint32_t index = 0; (index = sb_hint_find(bag, &word)) != SB_NONE;)
        if (sb_slot_claim(bag, index, word, pool->member, grant))
            return true;
    return false;
}

/* Last of all, since it costs the slot's owner its bias. */
static bool claim_biased(struct slotbag *pool, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    uint32_t index = sb_seats_find_free(bag);
    uint64_t word = index == SB_NONE ? 0 : sb_slot_unbias(bag, index);
    return sb_word_decode(word).state == SB_FREE &&
           sb_slot_claim(bag, index, word, pool->member, grant);
}

static bool claim_free(struct slotbag *pool, uint32_t recent, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (sb_rules(bag) & SB_RULES_FIFO ? claim_oldest(pool, recent, grant)
                                      : claim_recent(pool, recent, grant))
        return true;
    return claim_hinted(pool, grant) || (sb_bias_give_up(pool) && claim_hinted(pool, grant)) ||
           claim_biased(pool, grant);
}

/*
 * A pool whose slots turn over this fast is full only because its holders have been preempted.
 * Waiting in line would win a slot from a running thread, which would win it back, and so on at
 * the price of a wake-up each; giving up the processor once lets a holder finish.
 */
static bool should_yield(struct slotbag *pool, const struct sb_recent *recent)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (!recent->generation || recent->slot >= sb_slot_count(&handle->bag) ||
        handle->flags & SLOTBAG_IN_ORDER || !atomic_load(&sb_header(&handle->bag)->patience_ns))
        return false;
    uint32_t generation = (uint32_t)sb_read_word(&handle->bag, recent->slot).generation;
    return generation - recent->generation > FAST_TURNOVER_GRANTS;
}

int sb_borrow_one(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease,
                  const struct sb_interrupt *interrupt)
{
    struct sb_recent *recent = &sb_recents[pool->recent];
    sb_recent_update(pool);
    sb_bias_note_contention();
    if (sb_handle_of(pool)->pick || sb_has_planned_rules(&sb_handle_of(pool)->bag) ||
        !sb_may_lend(pool))
        return sb_acquire(pool, 1, SB_NONE, timeout_ms, lease, interrupt);
    if (sb_cells_any(&sb_handle_of(pool)->bag))
        sb_turn_note_borrow(pool);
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
        *recent = (struct sb_recent){
            lease->index, (uint32_t)sb_word_decode(lease->private_words[SB_LEASE_WORD]).generation};
    return rc;
}
