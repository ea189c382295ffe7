/*
 * Who is to have which slot, when that is not simply the oldest waiter and any slot. A pool is
 * *planned* if it has shares, fair=users or max_per_user, and while any of its waiters has picks.
 *
 * A plan is worked out from the slots' words and the wait list alone, and changes neither. So
 * everyone who reads the same state makes the same plan, and a death leaves nothing to repair.
 * offer.h carries plans out.
 *
 *   1. An offer to a waiter for one slot stands if the waiter responds and may have that slot. So
 *      do the offers of a waiter that is claiming them. These count as held.
 *   2. Every other free or offered slot is available. While some waiter can use one, the first such
 *      waiter takes as many as it needs or can: the least used values, and no value twice
 *      unless it needs more than the pool has.
 *
 * Nested jobs come first, and then the oldest. With fair=users the waiter whose user holds least
 * comes first. Among equals it is the one that has waited longest since it arrived or since its
 * user last returned a slot, so that users take turns even at one slot. A waiter that is gathering
 * several slots lets each user pass only until that user has returned one.
 *
 * A waiter is passed over if it would take its user past max_per_user, or needs more values than
 * work. One that has missed a slot through the cap, and has picks or needs several, is marked
 * `was_capped`. It then keeps its part of the cap from its own user's later waiters, who could
 * otherwise fill the cap each time that it was about to be served. Rechecks ask it to answer, as
 * they ask those who have offers, so it keeps nothing while it is stopped.
 *
 * The order is total, and the first waiter takes slots from any other that is gathering, so two
 * cannot deadlock.
 */
#ifndef SB_SHM_PLAN_H
#define SB_SHM_PLAN_H

#include "shm/cell.h"
#include "shm/pick.h"

#define SB_NEWCOMER SB_MAX_WAITERS /* in place of a cell */

/* A borrower that is not in line. It comes after its equals, and gets all it needs or nothing. */
struct sb_newcomer {
    uint32_t member;
    uint32_t need;
    const struct sb_pick *pick; /* or NULL */
};

struct sb_planned_slot {
    uint64_t word;
    uint64_t key;
    uint32_t cell;  /* that is to have it, or SB_NONE */
    uint32_t value; /* its entry in the table of values, if the pool has shares */
    bool is_open;   /* it can be lent: it is neither out nor parked */
    bool is_served; /* its cell has all that it needs */
};

enum sb_plan_use {
    SB_PLAN_TO_ACT,      /* sets WANTED on each word, and revokes biases */
    SB_PLAN_TO_READ,     /* changes nothing */
    SB_PLAN_AS_IF_READY, /* the same, and lends the parked slots that are usable too */
};

struct sb_plan {
    /* Set by the caller. */
    const struct sb_bag *bag;
    enum sb_plan_use use;
    uint32_t self;    /* a cell that counts as responsive, or SB_NONE */
    uint32_t opening; /* a slot that the caller is about to return or unpark, or SB_NONE */
    const struct sb_newcomer *newcomer; /* or NULL */

    uint32_t count;
    struct sb_planned_slot *slots;
    uint64_t
        unserved[SB_MAX_WAITERS / 64]; /* a bit for each cell that keeps slots or part of a cap */

    void *heap;
    uint64_t room[256]; /* enough for a small pool */
};

static inline bool sb_has_planned_rules(const struct sb_bag *bag)
{
    return sb_rules(bag) & SB_RULES_PLANNED;
}

static inline bool sb_has_pickers(const struct sb_bag *bag)
{
    for (uint32_t row = 0, rows = sb_cell_high_water(bag) / 64; row < rows; row++)
        if (atomic_load(&sb_sharing(bag)->pickers[row])) /* (W) */
            return true;
    return false;
}

static inline bool sb_is_planned(const struct sb_bag *bag)
{
    return sb_has_pickers(bag) || sb_has_planned_rules(bag);
}

/* Each plan that was begun is ended, and may be made many times in between. */
void sb_plan_begin(struct sb_plan *plan, const struct sb_bag *bag, enum sb_plan_use use);
void sb_plan_end(struct sb_plan *plan);

/* Without memory, or past the daemon's work budget, it has no slots: rechecks then take over. */
void sb_plan_make(struct sb_plan *plan);

/* Whether the plan gives this cell all that it needs. */
bool sb_plan_serves(const struct sb_plan *plan, uint32_t cell);

/* Whether a waiter other than this one could have all that it needs now. */
bool sb_plan_could_serve_other(const struct sb_bag *bag, uint32_t cell);

/* Whether a borrower could be served with no holder returning a slot: as a newcomer, or in line. */
bool sb_plan_needs_no_return(const struct sb_bag *bag, const struct sb_newcomer *borrower,
                             bool is_in_line);

#endif
