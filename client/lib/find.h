/* Borrowing one slot when the fast paths found none: a search, and then acquire.c. */
#ifndef SB_LIB_FIND_H
#define SB_LIB_FIND_H

#include "client/lib/bias.h"
#include "client/lib/membership.h"
#include "shm/hint.h"

/* For a thread that may be leaving its biased fast path. */
static inline void sb_recent_update(struct slotbag *pool)
{
    sb_bias_suspend(pool, &sb_recents[pool->recent].slot);
}

/* The next slot down the stack, if this member holds this one and that may be free; or SB_NONE. */
static inline uint32_t sb_slot_below(struct slotbag *pool, uint32_t index)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    /* Relaxed: both are only hints. */
    uint32_t below = atomic_load_explicit(&pool->slots[index].order, memory_order_relaxed);
    struct sb_word word =
        sb_word_decode(atomic_load_explicit(&pool->slots[index].word, memory_order_relaxed));
    if (__builtin_expect(word.state == SB_BIASED, 0))
        word = sb_read_word(bag, index);
    bool held = word.state == SB_HELD && word.owner == pool->member;
    return held && sb_hint_is_set(bag, below) ? below : SB_NONE;
}

int sb_borrow_one(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease,
                  const struct sb_interrupt *interrupt);

#endif
