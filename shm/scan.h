/*
 * Looking at every word: what a waiter does before it sleeps, a borrower before it gives up, and
 * anyone who may have swallowed a wake-up.
 *
 * A waiter loops: arm its cell, look, claim if the look found enough, else sleep on the signal.
 * A look sets WANTED on each held slot, so the next return takes the slow path and reads the line.
 *
 * That return drops WANTED and wakes one waiter, and a running thread may then cycle the slot
 * unseen. So the invariant is: while anyone is asleep, each slot is WANTED, offered or parked, or
 * somebody who is awake is bound to look. The woken waiter looks before it sleeps again, and
 * patrols (looks on behalf of the rest) when it leaves the line.
 *
 * If that somebody dies, the daemon patrols in its place. If it is stopped no event tells of it,
 * so sleeps are bounded. A recheck is a look that also pokes the cells that have offers, and
 * stalls those that have not answered since the recheck before.
 *
 * A waiter for several slots is a gatherer. It is overdue from the start, and leaves its offers
 * unclaimed until there are enough. Anyone older takes them from it, so only the oldest gathers
 * and two cannot deadlock. One that needs more slots than work keeps its ticket but is passed over:
 * its offers are void, and it looks only on behalf of the rest.
 *
 * A receiver looks at its queue instead. It gets no offers, which would upset the order; rather,
 * whoever finds a single message leaves it to an older receiver who is overdue.
 */
#ifndef SB_SHM_SCAN_H
#define SB_SHM_SCAN_H

#include "shm/cell.h"
#include "shm/slot.h"

/* Two rechecks void a stopped waiter's offer, within the promised 100 ms. */
#define SB_RECHECK_NS 45000000
/* A dozer has this many ahead of it, each of which may cost it one promised delay. */
#define SB_LONG_SLEEP_NS ((int64_t)SB_FRONT_WAITERS * 2 * SB_RECHECK_NS)

/* Cells that held an offer and had not answered at the last recheck. */
struct sb_unanswered {
    uint32_t count;
    struct {
        uint32_t cell;
        uint32_t signal;
    } list[8];
};

struct sb_scanner {
    const struct sb_bag *bag;
    uint32_t member;
    uint32_t cell;   /* SB_NONE when not in line */
    uint32_t need;   /* 0 for a patrol */
    uint32_t queue;  /* to receive from; SB_NONE to borrow */
    uint32_t from;   /* set by a look: where claiming starts */
    uint64_t sum;    /* set by a look: the same twice running if nothing moved meanwhile */
    bool has_looked; /* false for a newcomer, who has no wake-up to pass on */
};

/*
 * 0 if `need` slots can be claimed, else -EAGAIN; -ESHUTDOWN; -EHOSTDOWN if making slots fails and
 * the pool is to fail fast; or -ERANGE if the pool can never give that many. With suspects, it is a
 * recheck.
 */
int sb_scan(struct sb_scanner *scanner, struct sb_unanswered *suspects);

/* Claims the next of the slots that the look found. False if others took them first. */
bool sb_claim_next(struct sb_scanner *scanner, struct sb_grant *grant);

/* Leaves the line, passing on its wake-up and any offers. */
void sb_leave(struct sb_scanner *scanner, bool served);

/* Looks on behalf of whoever waits: as a recheck, or with no suspects in place of one who died. */
void sb_scan_for_waiters(const struct sb_bag *bag, struct sb_unanswered *suspects);

/* For a waiter, before it looks again or gives up: counts a wake-up that it should have had. */
void sb_count_lost_wake_up(const struct sb_scanner *scanner);

#endif
