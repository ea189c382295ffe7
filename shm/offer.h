/*
 * Carrying out a plan (plan.h): each slot is offered to the waiter who is to have it, or freed.
 *
 * Whoever changes what a plan depends on then replans: it makes a plan, changes the words
 * that differ from it, and repeats until none does. Each change is one CAS from the word that the
 * plan read, so a stale plan can only fail or be corrected by the next round.
 *
 * Invariant: while anyone is asleep, the words agree with the plan or somebody is bound to replan.
 * Every word stays WANTED, so no return takes the fast path. The last to change a word or a cell
 * reads all of them afterwards, by (W) in cell.h. A death or a stop on the way leaves what it does
 * in any dispatch (slot.h), and the daemon's scan or a waiter's recheck replans instead.
 *
 * An offer does not enforce max_per_user, since two plans may be carried out at once. A borrower
 * claims first and counts its user's slots afterwards; see sb_claim_planned().
 */
#ifndef SB_SHM_OFFER_H
#define SB_SHM_OFFER_H

#include "shm/plan.h"

/* Afterwards the words agree with the plan, but for the slots that it gives to a newcomer. */
void sb_apply_plan(struct sb_plan *plan);
void sb_replan(const struct sb_bag *bag);

/* Passes on a slot that is being returned or unparked. False if its word was not `seen`. */
bool sb_replan_with(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint64_t lease_flags);

#endif
