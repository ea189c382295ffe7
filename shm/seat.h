/*
 * A slot that one thread keeps reusing is biased to that thread, which then borrows and returns it
 * without a CAS. The slot's word names a seat: a cache line that holds the word as it would
 * otherwise be, FREE or HELD. Only the thread writes that copy.
 *
 *   The owner    stores the next word in its seat, and then reads the slot's word. If that is
 *                unchanged, the step has happened. If not, it settles the bias. These steps are
 *                in client/lib/slotbag-inline.h.
 *   A revoker    sets WANTED on the slot's word, makes every running thread pass a memory barrier,
 *                and settles the bias. It never waits for the owner.
 *   To settle    is to propose a word by a CAS on the seat's `outcome`, and then to copy the
 * outcome to the slot by another. A revoker proposes what it reads in the seat. The first proposal
 * wins, so the owner learns exactly whether its last step happened.
 *
 * The slot is then an ordinary one again. Every other step (slot.h) revokes first, and a lease is
 * the same whichever way it was granted. Readers revoke nothing: see sb_load_word().
 *
 * The tempting design has no barrier. The owner's store may then still be in its processor's store
 * buffer when it has read the slot's word, and a revoker would take a slot that is in use.
 *
 * A biased word has a serial number in place of the generation, so it never comes round again, and
 * a revoker that was preempted can only fail. A seat is given up only by its thread, or after that
 * thread's death, since the thread may be about to store to it. A death leaves:
 *
 *   of the owner   a seat that names its member, which the daemon settles and frees
 *   of a revoker   a biased word with WANTED. Anyone can repeat the revoker's steps
 *
 * Orderings (B): the owner has only a compiler barrier between its store and its load. The
 * revoker's membarrier() stands in for the fence there, so either the owner sees WANTED or the
 * revoker sees the store. For (P), the owner's store at a return is a release, and every proposal
 * is an acquire.
 */
#ifndef SB_SHM_SEAT_H
#define SB_SHM_SEAT_H

#include "shm/bag.h"

/*
 * Ends a lease that nobody wants, and leaves its slot biased to a new seat of the caller's. Gives
 * the biased word, or 0 if it did neither.
 */
uint64_t sb_seat_take(const struct sb_bag *bag, uint32_t index, uint64_t granted);

/*
 * For the owner, or on its behalf if it can take no more steps: ends the bias with this proposal
 * unless it has been ended, and gives the outcome. The seat is then to be freed.
 */
uint64_t sb_seat_settle(const struct sb_bag *bag, uint32_t seat, uint64_t proposal);
void sb_seat_free(const struct sb_bag *bag, uint32_t seat);
/* Both of those, with the seat's word as the proposal. */
void sb_seat_vacate(const struct sb_bag *bag, uint32_t seat);

/* SB_NONE if it is free. */
static inline uint32_t sb_seat_member(const struct sb_bag *bag, uint32_t seat)
{
    return atomic_load(&sb_seat_at(bag, seat)->member) - 1;
}

static inline uint32_t sb_seat_high_water(const struct sb_bag *bag)
{
    return sb_min(atomic_load(&sb_header(bag)->seat_high_water), SB_MAX_SEATS);
}

/* A biased slot that is free, or SB_NONE. It prefers one whose owner is not running. */
uint32_t sb_seats_find_free(const struct sb_bag *bag);

/* Ends a slot's bias if it has one, and gives its word. That may be biased again by then. */
uint64_t sb_slot_unbias(const struct sb_bag *bag, uint32_t index);

/* Ends every bias, with one barrier for many. */
void sb_seats_revoke_all(const struct sb_bag *bag);

#endif
