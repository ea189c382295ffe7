/*
 * The steps that change a slot's word (word.h). Each is one compare-and-swap (CAS).
 *
 *                claim                          dispatch: the oldest waiter is overdue
 *      FREE  ------------>  HELD  ---------------------------------------->  OFFERED
 *        ^                 |  |  ^                    claim                   |   |
 *        +-----------------+  |  +--------------------------------------------+   |
 *        |  return            | release with RECALL          dispatch: it is void |
 *        |                    v                                                   |
 *        +-- unpark ------ PARKED                      to FREE or another cell <--+
 *
 * To dispatch a slot is to choose between freeing it and offering it. An offer reserves the slot
 * for one waiter, who has waited past the pool's patience and so is overdue. The offer is void if
 * that waiter does not respond. A parked slot is with the daemon, and nobody can borrow it.
 *
 * Handing every slot on would make each borrow pay for a sleep and a wake-up. So a thread that
 * waited for a slot, and comes straight back for it, has a turn: for that long its returns free the
 * slot and wake nobody, provided that a watcher (cell.h) will find the slot if the thread does not
 * come back. The slot is not reserved meanwhile. Any borrow may take it, and any scan dispatches
 * it.
 *
 * In a planned pool (plan.h) every dispatch is made by offer.h, and there are no turns.
 *
 * A return that has work to do, such as a wipe, goes from HELD to LEAVING first, and from there as
 * from HELD. queue.h has the steps to and from QUEUED, and seat.h those to and from BIASED.
 *
 * The tempting design takes a slot and then records its owner, or keeps a count of free slots.
 * A death between those two steps would lose the slot. Here a death leaves:
 *
 *   before a claim          nothing
 *   after it                a word that names the dead member, which the daemon releases
 *   after a dispatch's CAS  a free or offered slot, and nobody woken. The daemon's scan for the
 *                           waiters finds it, or failing that a waiter's recheck (scan.h)
 *
 * Orderings (P): whatever takes a slot out of HELD is at least a release, and whatever makes it
 * HELD is at least an acquire. Every step between is a read-modify-write, which carries the release
 * on, so each holder sees its predecessor's writes. The slow steps are sequentially consistent,
 * for (W) in cell.h and (H) in hint.c.
 */
#ifndef SB_SHM_SLOT_H
#define SB_SHM_SLOT_H

#include "shm/bag.h"

struct sb_grant {
    uint64_t word;        /* as granted, without SB_SLOW_BITS */
    uint32_t lease_flags; /* so that it is passed in registers: a copy in memory stalls */
    uint32_t index;
};

/* The whole of an uncontended borrow. `step` is the member's sb_word_grant_step(). */
static inline bool sb_slot_claim_fast(_Atomic uint64_t *word, uint64_t step, uint64_t *granted)
{
    /* Relaxed: only a guess for the CAS. */
    uint64_t seen = atomic_load_explicit(word, memory_order_relaxed);
    *granted = seen + step;
    /* Acquire (P): pairs with the last holder's release. On failure we touch nothing. */
    return __builtin_expect((uint8_t)seen == SB_FREE, 1) &&
           atomic_compare_exchange_strong_explicit(word, &seen, *granted, memory_order_acquire,
                                                   memory_order_relaxed);
}

/* The whole of a return that nobody wants. WANTED or RECALL in the word makes it fail. */
static inline bool sb_slot_return_fast(_Atomic uint64_t *word, uint64_t granted)
{
    /* Release (P): pairs with the next claim. On failure the slow path reads the word again. */
    return atomic_compare_exchange_strong_explicit(word, &granted, SB_WORD_RETURNED(granted),
                                                   memory_order_release, memory_order_relaxed);
}

/* Takes a slot that was seen free, or offered to the caller. */
bool sb_slot_claim(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint32_t member,
                   struct sb_grant *grant);

enum sb_release {
    SB_NOT_HELD,
    SB_RELEASED,
    SB_RECALLED, /* parked: the daemon should be told */
};

/* Ends the lease with this word: a slow return, a discard, or the daemon's reclaim. */
enum sb_release sb_slot_release(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                                uint64_t lease_flags);

/*
 * A return by a thread that is expected straight back, which wakes nobody. False, with nothing
 * done, if there is no watcher, or the first waiter is overdue and the caller's turn is over.
 */
bool sb_slot_release_quietly(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                             bool has_turn);

/* As sb_slot_release(), but always parks the slot. The daemon also revokes a lease with this. */
bool sb_slot_release_to_daemon(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                               uint64_t lease_flags, enum sb_lease_end why);

/* From one state in which a slot is out to another, keeping its SB_SLOW_BITS. */
bool sb_slot_move(const struct sb_bag *bag, uint32_t index, uint64_t from, uint64_t to);

/*
 * Ends a lease but keeps the slot, so that a racing return of the same lease cannot free what is
 * being wiped or counted. Gives the word to release it by, or 0 if the lease had ended.
 */
uint64_t sb_slot_begin_leaving(const struct sb_bag *bag, uint32_t index, uint64_t granted);

static inline bool sb_slot_is_held(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    return (sb_load_word(bag, index) & ~SB_SLOW_BITS) == granted;
}

/* Ties a lease to a thread. The reader gets that thread, or 0 if the lease has none. */
void sb_slot_bind(const struct sb_bag *bag, uint32_t index, uint64_t granted, uint32_t tid);
uint32_t sb_slot_bound_thread(const struct sb_bag *bag, uint32_t index, uint64_t granted);

/*
 * Offers a free slot, or a void offer, to the oldest waiter if that one is overdue; otherwise
 * frees it and wakes the oldest, whom running threads may overtake. `self` is the caller's cell,
 * or SB_NONE. False if the word was not `seen` any more.
 */
bool sb_slot_dispatch(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint32_t self);

/* Finishes a dispatch whose caller may have died after its CAS. */
void sb_slot_dispatch_again(const struct sb_bag *bag, uint32_t index, uint64_t offer);

/* For the daemon. Both give true if they parked the slot. A recall parks a held one on return. */
bool sb_slot_park(const struct sb_bag *bag, uint32_t index);
bool sb_slot_recall(const struct sb_bag *bag, uint32_t index);
void sb_slot_unrecall(const struct sb_bag *bag, uint32_t index);
void sb_slot_unpark(const struct sb_bag *bag, uint32_t index);
/* Replaces the flags for a parked slot's next lease. False if it is not parked. */
bool sb_slot_mark(const struct sb_bag *bag, uint32_t index, uint64_t lease_flags);
/* With SB_FRESH, before its contents are replaced. */
bool sb_slot_mark_fresh(const struct sb_bag *bag, uint32_t index);

#endif
