/*
 * The deadline of a pool with host_timeout. etcd may give a silent host's slots to others, so the
 * host must have stopped using them by then. At each renewal the daemon writes when each stage of
 * that is due (layout.h). From then on time alone decides, so it holds without the daemon.
 *
 * A borrower claims, and then checks. So a lease is in the words well before anyone looks for
 * leases to end. It checks before it claims too, so as not to be taken for a holder.
 *
 * The fast paths check nothing. A member that joins a pool with a deadline keeps off them, and says
 * so with SB_MEMBER_KEEPS_DEADLINE. For the members from before the deadline, the daemon sets
 * SB_RULES_DEADLINE_IS_NEW, which makes every step a slow one, until each has said the same.
 *
 * Times are by CLOCK_BOOTTIME, which counts a suspend, as the initial time namespace has it. Each
 * process takes off its own namespace's offset.
 */
#ifndef SB_SHM_DEADLINE_H
#define SB_SHM_DEADLINE_H

#include "shm/bag.h"

#define SB_NO_DEADLINE INT64_MAX

static inline struct sb_deadline *sb_deadline(const struct sb_bag *bag)
{
    return &sb_header(bag)->deadline;
}

static inline bool sb_is_in_cluster(const struct sb_bag *bag)
{
    return atomic_load(&sb_deadline(bag)->state) != SB_NOT_IN_CLUSTER;
}

static inline bool sb_has_deadline(const struct sb_bag *bag)
{
    return atomic_load(&sb_deadline(bag)->state) == SB_WITH_DEADLINE;
}

/* While this is true the daemon keeps every slot out of service, and has none made. */
static inline bool sb_has_expired(const struct sb_bag *bag)
{
    return sb_has_deadline(bag) && atomic_load(&sb_deadline(bag)->has_expired);
}

/* Comes before any use of the clock. False if /proc does not say what the offset is. */
bool sb_deadline_find_clock(struct sb_bag *bag);
int64_t sb_deadline_now_ns(const struct sb_bag *bag);

static inline int64_t sb_deadline_due_ns(const struct sb_bag *bag, enum sb_deadline_stage stage)
{
    return sb_has_deadline(bag) ? atomic_load(&sb_deadline(bag)->stage_ns[stage]) : SB_NO_DEADLINE;
}

/* The clock is read first, so that a delay in between cannot make a healthy host look late. */
static inline bool sb_deadline_has_passed(const struct sb_bag *bag, enum sb_deadline_stage stage)
{
    if (!sb_has_deadline(bag))
        return false;
    int64_t now = sb_deadline_now_ns(bag);
    return now >= sb_deadline_due_ns(bag, stage);
}

/*
 * For how long to sleep before looking again: until the next stage, but never long, since sleeps
 * do not count a suspend and the deadline may be brought forward.
 */
int64_t sb_deadline_sleep_ns(const struct sb_bag *bag, int64_t now);

/* For the daemon. Wakes the waiters, if lending had stopped. */
void sb_deadline_set(const struct sb_bag *bag, const int64_t stage_ns[SB_DEADLINE_STAGES]);

/*
 * A revoked token is in use until it has been destroyed, and its word no longer says by whom. So
 * its holder leaves a mark, which it removes at its return, as the daemon does once it is
 * destroyed.
 */
static inline _Atomic uint64_t *sb_token_mark_at(const struct sb_bag *bag, uint32_t index)
{
    return &sb_slot_at(bag, index)->value.user;
}

static inline uint64_t sb_token_mark(uint64_t granted, uint32_t incarnation)
{
    return (uint64_t)incarnation << 32 | (uint32_t)(granted >> SB_OWNER_SHIFT);
}

static inline uint32_t sb_token_mark_member(uint64_t mark)
{
    return (uint32_t)mark % SB_OWNER_LIMIT;
}

static inline uint32_t sb_token_mark_incarnation(uint64_t mark)
{
    return (uint32_t)(mark >> 32);
}

/* Whether its holder may be using the slot: it has neither begun to return it nor exported it. */
static inline bool sb_word_is_in_use(struct sb_word word)
{
    return word.state == SB_HELD && !word.is_exported;
}

/* Whether the member has a slot in use, or a revoked token that still exists. */
bool sb_member_uses_slots(const struct sb_bag *bag, uint32_t member, uint32_t incarnation);

#endif
