#include "shm/slot.h"

#include "shm/cell.h"
#include "shm/change_word.h"
#include "shm/hint.h"
#include "shm/offer.h"
#include "shm/probes.h"
#include "shm/seat.h"
#include "shm/users.h"
#include "shm/waker.h"

/* Between members that behave, a CAS succeeds within a few tries. The daemon must not spin. */
#define TRIES 1024

__attribute__((cold, noinline)) static uint64_t
unbias_if_held(const struct sb_bag *bag, uint32_t index, uint64_t granted, uint64_t word)
{
    return sb_slot_is_held(bag, index, granted) ? sb_slot_unbias(bag, index) : word;
}

/* Gives the slot's word, having ended its bias if that hides this lease. */
static inline uint64_t load_for_lease(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    uint64_t word = atomic_load(sb_word_at(bag, index));
    return sb_word_state(word) == SB_BIASED ? unbias_if_held(bag, index, granted, word) : word;
}

bool sb_slot_claim(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint32_t member,
                   struct sb_grant *grant)
{
    /* First, so that a reclaim reads this far. */
    sb_raise(&sb_header(bag)->slot_high_water, index + 1);
    uint64_t granted = ((seen & SB_GENERATION_MASK) | SB_FREE) + sb_word_grant_step(member);
    /* An offered slot has no hint, and others may be waiting: its return must be slow. */
    uint64_t wanted = sb_word_state(seen) == SB_OFFERED ? SB_WANTED : seen & SB_WANTED;
    uint32_t lease_flags = seen & SB_LEASE_FLAGS_MASK;
    if (!atomic_compare_exchange_strong(sb_word_at(bag, index), &seen, granted | wanted))
        return false;
    *grant = (struct sb_grant){.word = granted, .lease_flags = lease_flags, .index = index};
    return true;
}

static bool pass_on(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint64_t lease_flags,
                    uint32_t self, struct sb_waker *waker)
{
    for (int tries = 0; tries < TRIES; tries++) {
        struct sb_waiter first = sb_next_borrower(bag, self);
        if (first.cell != SB_NONE)
            sb_waker_announce(bag, waker);
        uint64_t next = lease_flags | (first.overdue ? sb_word_moved(seen, SB_OFFERED, first.cell)
                                                     : sb_word_moved(seen, SB_FREE, 0));
        if (next != (seen & ~SB_WANTED)) {
            if (first.overdue)
                sb_raise(&sb_header(bag)->slot_high_water, index + 1);
            next |= sb_rules(bag) & SB_RULES_SLOW ? SB_WANTED : 0;
            if (!sb_change_word(bag, index, seen, next)) {
                /* We dropped WANTED and another thread took the slot: a waiter must set it. */
                if (tries > 0 && first.cell != SB_NONE)
                    sb_cell_wake(bag, first.cell);
                return tries > 0;
            }
            seen = next;
            if (!first.overdue)
                sb_hint_set(bag, index);
            /* (W): whoever armed meanwhile must not sleep beside a slot that it could take. */
            if (!first.overdue || sb_cell_is_multi_slot(bag, first.cell))
                continue;
        }
        if (first.cell == SB_NONE || first.cell == self)
            break;
        enum sb_signal found = sb_cell_wake(bag, first.cell);
        /* The cell may have changed hands, and a receiver would not claim the offer. */
        if ((found == SB_ARMED || (found == SB_WOKEN && first.overdue)) &&
            sb_cell_queue(bag, first.cell) == SB_NONE)
            break;
    }
    return true;
}

static bool dispatch(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint64_t lease_flags,
                     uint32_t self)
{
    if (sb_is_planned(bag))
        return sb_replan_with(bag, index, seen, lease_flags);
    struct sb_waker waker = sb_waker_begin(bag);
    bool passed = pass_on(bag, index, seen, lease_flags, self, &waker);
    if (sb_is_planned(bag)) /* (W): it became so meanwhile */
        sb_replan(bag);
    sb_waker_end(bag, waker);
    return passed;
}

bool sb_slot_dispatch(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint32_t self)
{
    return dispatch(bag, index, seen, 0, self);
}

void sb_slot_dispatch_again(const struct sb_bag *bag, uint32_t index, uint64_t offer)
{
    uint32_t cell = sb_word_owner(offer);
    bool stands = sb_cell_is_responsive(bag, cell);
    if (!sb_is_planned(bag)) /* else the scan for the waiters, which follows, replans */
        dispatch(bag, index, offer, 0,
                 stands ? cell : SB_NONE); /* it keeps its place as it wakes */
    if (stands)
        sb_cell_wake(bag, cell);
}

/* A step that frees no slot may still bring its holder's user under max_per_user. */
__attribute__((cold, noinline)) static bool
step_and_replan(const struct sb_bag *bag, uint32_t index, uint64_t from, uint64_t to,
                bool (*step)(const struct sb_bag *, uint32_t, uint64_t, uint64_t))
{
    struct sb_waker waker = sb_waker_begin(bag);
    sb_waker_announce(bag, &waker);
    bool stepped = step(bag, index, from, to);
    if (stepped && sb_cells_any(bag)) /* (W) */
        sb_replan(bag);
    sb_waker_end(bag, waker);
    return stepped;
}

static inline bool move(const struct sb_bag *bag, uint32_t index, uint64_t from, uint64_t to)
{
    /* Cleared by sb_cells_wake_receiver(), which follows each step into a queue. */
    if (sb_word_state(to) == SB_QUEUED && sb_cells_any(bag))
        sb_set_flag(sb_waker_flag(bag, sb_word_owner(to)), true);
    uint64_t seen = load_for_lease(bag, index, from);
    for (int tries = 0; tries < TRIES && (seen & ~SB_SLOW_BITS) == from; tries++)
        if (atomic_compare_exchange_strong(sb_word_at(bag, index), &seen,
                                           to | (seen & SB_SLOW_BITS)))
            return true;
    return false;
}

bool sb_slot_move(const struct sb_bag *bag, uint32_t index, uint64_t from, uint64_t to)
{
    if (!sb_has_planned_rules(bag) || !sb_word_has_holder(from) ||
        (sb_word_has_holder(to) && sb_word_owner(to) == sb_word_owner(from)))
        return move(bag, index, from, to);
    sb_user_note_return(bag, sb_word_owner(from));
    return step_and_replan(bag, index, from, to, move);
}

/* The slot ceases to be a message here, so that a death during a wipe redelivers nothing. */
uint64_t sb_slot_begin_leaving(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    uint64_t leaving = sb_word_moved(granted, SB_LEAVING, sb_word_owner(granted));
    return sb_word_state(granted) == SB_HELD && sb_slot_move(bag, index, granted, leaving) ? leaving
                                                                                           : 0;
}

void sb_slot_bind(const struct sb_bag *bag, uint32_t index, uint64_t granted, uint32_t tid)
{
    struct sb_slot *slot = sb_slot_at(bag, index);
    atomic_store(&slot->bound_tid, tid);
    atomic_store(&slot->bound_word, granted); /* pairs with the first load below */
}

uint32_t sb_slot_bound_thread(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    struct sb_slot *slot = sb_slot_at(bag, index);
    return atomic_load(&slot->bound_word) == granted ? atomic_load(&slot->bound_tid) : 0;
}

static enum sb_release release(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                               uint64_t lease_flags, bool to_daemon, enum sb_lease_end why)
{
    for (int tries = 0; tries < TRIES; tries++) {
        uint64_t seen = load_for_lease(bag, index, granted);
        if (!sb_word_is_out(seen) || (seen & ~SB_SLOW_BITS) != granted)
            break;
        /* Before the CAS, so that a tracer hears of it before the wait that it ends. */
        if (tries == 0 && sb_cells_any(bag))
            SB_PROBE(hand_off, sb_header(bag)->pool_id, sb_word_owner(granted), index);
        bool is_planned = sb_has_planned_rules(bag) && sb_word_has_holder(granted);
        if (is_planned)
            sb_user_note_return(bag, sb_word_owner(granted));
        uint64_t parked = lease_flags | sb_word_moved(seen, SB_PARKED, why);
        if (!to_daemon && !(seen & SB_RECALL)) {
            if (dispatch(bag, index, seen, lease_flags, SB_NONE))
                return SB_RELEASED;
        } else if (is_planned ? step_and_replan(bag, index, seen, parked, sb_change_word)
                              : sb_change_word(bag, index, seen, parked)) {
            return SB_RECALLED;
        }
    }
    return SB_NOT_HELD;
}

enum sb_release sb_slot_release(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                                uint64_t lease_flags)
{
    return release(bag, index, granted, lease_flags, false, SB_END_RETURNED);
}

bool sb_slot_release_quietly(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                             bool has_turn)
{
    uint64_t seen = granted | SB_WANTED;
    if (!sb_word_has_holder(granted) || atomic_load(sb_word_at(bag, index)) != seen ||
        !sb_cells_are_watched(bag) || sb_is_planned(bag))
        return false;
    struct sb_waiter first = sb_next_borrower(bag, SB_NONE);
    if (first.cell == SB_NONE || first.in_order || (first.overdue && !has_turn))
        return false;
    SB_PROBE(hand_off, sb_header(bag)->pool_id, sb_word_owner(granted), index);
    struct sb_waker waker = sb_waker_begin(bag);
    sb_waker_announce(bag, &waker);
    /* WANTED stays, so that the next return finds out whether the turn is over. */
    uint64_t freed = SB_WORD_RETURNED(granted) | SB_WANTED;
    bool released = atomic_compare_exchange_strong(sb_word_at(bag, index), &seen, freed);
    if (released)
        sb_hint_set(bag, index);
    if (released && !sb_cells_are_watched(bag)) /* (W) */
        dispatch(bag, index, freed, 0, SB_NONE);
    sb_waker_end(bag, waker);
    return released;
}

bool sb_slot_release_to_daemon(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                               uint64_t lease_flags, enum sb_lease_end why)
{
    return release(bag, index, granted, lease_flags, true, why) == SB_RECALLED;
}

static bool park(const struct sb_bag *bag, uint32_t index, uint64_t if_held)
{
    uint64_t last_bias = 0;
    for (int tries = 0; tries < TRIES; tries++) {
        uint64_t seen = sb_slot_unbias(bag, index);
        if (sb_word_state(seen) == SB_PARKED)
            return false;
        if (sb_word_state(seen) == SB_BIASED) {
            if ((seen | SB_WANTED) == last_bias)
                return false; /* it outlasted a revocation: damage, or the budget has run out */
            last_bias = seen | SB_WANTED;
            continue;
        }
        bool held = sb_word_is_out(seen);
        uint64_t next = held ? seen | if_held : sb_word_moved(seen, SB_PARKED, 0);
        if (next == seen || atomic_compare_exchange_strong(sb_word_at(bag, index), &seen, next))
            return !held;
        sb_slot_want(bag, index); /* slows a holder that cycles too fast for our CAS */
    }
    return false;
}

bool sb_slot_park(const struct sb_bag *bag, uint32_t index)
{
    return park(bag, index, 0);
}

bool sb_slot_recall(const struct sb_bag *bag, uint32_t index)
{
    return park(bag, index, SB_RECALL);
}

void sb_slot_unrecall(const struct sb_bag *bag, uint32_t index)
{
    atomic_fetch_and(sb_word_at(bag, index), ~SB_RECALL);
}

bool sb_slot_mark(const struct sb_bag *bag, uint32_t index, uint64_t lease_flags)
{
    uint64_t seen = atomic_load(sb_word_at(bag, index));
    return sb_word_state(seen) == SB_PARKED &&
           sb_change_word(bag, index, seen, (seen & SB_GENERATION_MASK) | lease_flags | SB_PARKED);
}

bool sb_slot_mark_fresh(const struct sb_bag *bag, uint32_t index)
{
    return sb_slot_mark(bag, index, SB_FRESH);
}

void sb_slot_unpark(const struct sb_bag *bag, uint32_t index)
{
    uint64_t seen = atomic_load(sb_word_at(bag, index));
    if (sb_word_state(seen) == SB_PARKED)
        dispatch(bag, index, seen, sb_word_generation(seen) ? 0 : SB_FRESH, SB_NONE);
}
