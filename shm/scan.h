/*
 * A scan is a pass over every slot's word. A waiter scans before it sleeps, a borrower before it
 * gives up, and so does anyone who may have swallowed a wake-up. A waiter loops:
 *
 *   1. It arms its cell (cell.h).
 *   2. It scans, and sets WANTED on each held slot. The next return of such a slot takes the slow
 *      path, which reads the wait list. If it finds too little and some slots are biased (seat.h),
 *      it revokes those and scans again.
 *   3. It claims, if the scan found enough. Otherwise it sleeps on its cell's signal.
 *
 * A slow return drops WANTED and wakes one waiter, and a running thread may then borrow and return
 * the slot unseen. So the invariant is: while anyone is asleep, each slot is WANTED, offered or
 * parked, or somebody who is awake is bound to scan. The woken waiter scans before it sleeps again.
 * When it leaves the list, it scans for the others: it takes nothing, and dispatches what it finds.
 *
 * If that waiter dies, the daemon scans for the others instead. If it is stopped, no event tells of
 * it, so every sleep ends in a recheck. A recheck is a scan that also wakes the cells that have
 * offers, and stalls those that have not answered since the recheck before.
 *
 * A waiter with n ahead of it may put off its recheck for the time of n. If all n are stopped, it
 * then takes one more recheck to pass each, which is within their 100 ms each. Whoever leaves ends
 * the long sleep of those that no longer have their n ahead.
 *
 * A multi-slot waiter needs several slots at once. It is overdue from the start, and leaves its
 * offers unclaimed until there are enough. Any older waiter takes them from it, so only the oldest
 * collects offers, and two cannot deadlock. One that needs more slots than are working keeps its
 * ticket but is passed over: its offers are void, and it scans only for the others.
 *
 * In a planned pool (plan.h) a scan replans (offer.h), and every waiter is served by
 * offers. Rechecks, stalls and the scans for the others are the same.
 *
 * A receiver scans its queue instead. It gets no offers, which would upset the messages' order.
 * Instead, whoever finds a single message leaves it to an older receiver that is overdue.
 */
#ifndef SB_SHM_SCAN_H
#define SB_SHM_SCAN_H

#include "shm/cell.h"
#include "shm/pick.h"
#include "shm/slot.h"

/* Two rechecks void a stopped waiter's offer, within the promised 100 ms. */
#define SB_RECHECK_NS 45000000
#define SB_MAX_UNANSWERED 8u

/* Cells that held an offer and had not answered at the last recheck. */
struct sb_unanswered {
    uint32_t count;
    struct {
        uint32_t cell;
        uint32_t signal;
    } list[SB_MAX_UNANSWERED];
};

/* Why a planned pool can never meet a request. */
struct sb_refusal {
    enum {
        SB_TOO_FEW_SLOTS,
        SB_OVER_CAP,
        SB_TOO_FEW_VALUES
    } cause;
    uint32_t most; /* that it could give */
};

struct sb_scanner {
    const struct sb_bag *bag;
    uint32_t member;
    uint32_t cell;    /* SB_NONE when not on the wait list */
    uint32_t need;    /* 0 in a scan for the others */
    uint32_t queue;   /* one of a queue's lines; SB_NONE to borrow */
    uint32_t thread;  /* of a receiver that may hold messages; see stream.h */
    uint32_t from;    /* set by a scan: where claiming starts */
    uint64_t sum;     /* set by a scan: the same twice running if nothing moved meanwhile */
    bool has_scanned; /* false for a newcomer, who has no wake-up to pass on */

    const struct sb_pick *pick; /* NULL for any slot. It is not read once the cell has a copy */
    bool is_planned;            /* set by a scan: claim by sb_claim_planned() */
    struct sb_refusal refusal;  /* set with -ERANGE */
};

/*
 * 0 if `need` slots can be claimed, else -EAGAIN; -ESHUTDOWN; -EHOSTDOWN if making slots fails and
 * the pool is to fail fast; -EPIPE at the end of a stream; or -ERANGE if the pool can never give
 * that many. If `unanswered` is given, the scan is a recheck.
 */
int sb_scan(struct sb_scanner *scanner, struct sb_unanswered *unanswered);

/* Claims the next of the slots that the scan found. False if others took them first. */
bool sb_claim_next(struct sb_scanner *scanner, struct sb_grant *grant);

/*
 * Claims all that it needs. If that gives false, the caller must put back what was claimed and scan
 * again. `grants` has room for `need`.
 */
bool sb_claim_planned(struct sb_scanner *scanner, struct sb_grant grants[], uint32_t *claimed);

/* Leaves the wait list, and passes on the waiter's wake-up and any offers. */
void sb_leave(struct sb_scanner *scanner, bool served);

/* Scans for the others: as a recheck or, if `unanswered` is NULL, in place of a dead waiter. */
void sb_scan_for_waiters(const struct sb_bag *bag, struct sb_unanswered *unanswered);

/* For a waiter, before it scans again or gives up: counts a wake-up that it should have had. */
void sb_count_lost_wake_up(const struct sb_scanner *scanner);

#endif
