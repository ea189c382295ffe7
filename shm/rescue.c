#include "shm/rescue.h"

#include "shm/deadline.h"
#include "shm/plan.h"
#include "shm/queue.h"
#include "shm/waker.h"

/* Counts a rescue, unless one has been counted since this serial: probably for the same loss. */
static bool count(const struct sb_bag *bag, uint32_t serial)
{
    struct sb_header *header = sb_header(bag);
    uint64_t seen = atomic_load(&header->latest_rescues);
    if (seen >> SB_SERIAL_SHIFT != serial)
        return false;
    uint64_t next = (uint64_t)(serial + 1) << SB_SERIAL_SHIFT | (uint32_t)(seen << 1 | 1);
    atomic_fetch_add(&header->counters.rescues, 1); /* first, so that it never goes below 0 */
    if (atomic_compare_exchange_strong(&header->latest_rescues, &seen, next)) /* (R) */
        return true;
    atomic_fetch_sub(&header->counters.rescues, 1);
    return false;
}

/* The oldest sleeper would have taken any free or offered slot, unless its offers are too few. */
static bool could_serve(const struct sb_bag *bag, uint32_t queue, uint32_t newcomer)
{
    /* Those who make room for a sender do not flag that, so its late wake-up would look lost. */
    if (queue != SB_NONE && (queue >= SB_ROOM || !sb_queue_backlog(bag, queue)))
        return false;
    if (sb_deadline_has_passed(bag, SB_STOP_LENDING))
        return false;
    if (queue == SB_NONE && sb_is_planned(bag))
        return sb_plan_could_serve_other(bag, newcomer);
    uint32_t oldest = queue == SB_NONE ? sb_next_borrower(bag, SB_NONE).cell
                                       : sb_next_receiver(bag, queue, SB_NONE).cell;
    if (oldest == SB_NONE || oldest == newcomer)
        return false;
    if (queue != SB_NONE)
        return true;
    uint32_t need = sb_cell_need(bag, oldest);
    for (uint32_t index = 0, end = sb_slot_count(bag), offers = 0; index < end; index++) {
        uint64_t word = sb_load_word(bag, index);
        if (sb_word_state(word) != SB_FREE && sb_word_state(word) != SB_OFFERED)
            continue;
        if (!sb_word_is(word, SB_OFFERED, oldest) || ++offers >= need)
            return true;
    }
    return false;
}

/* 0 if somebody is bound to scan or to wake. Otherwise a sum that changes when any waiter acts. */
static uint64_t sum_at_rest(const struct sb_bag *bag, uint32_t queue, uint32_t newcomer)
{
    if (atomic_load(sb_waker_flag(bag, queue)) || atomic_load(&sb_header(bag)->closed) ||
        (queue == SB_NONE && sb_cells_are_watched(bag)))
        return 0;
    uint64_t sum = 1 + atomic_load(&sb_header(bag)->next_ticket);
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        if (!atomic_load(&sb_cell_at(bag, cell)->owner) || sb_cell_queue(bag, cell) != queue)
            continue;
        uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal); /* (R) */
        if (cell == newcomer ? sb_signal_state(signal) != SB_ARMED
                             : !sb_cell_sleeps_on(bag, cell, signal))
            return 0;
        sum += signal & ~SB_SIGNAL_MASK;
    }
    return sum;
}

void sb_count_missing_signal(const struct sb_bag *bag, uint32_t queue, uint32_t newcomer)
{
    uint32_t serial = sb_rescue_serial(bag);
    if (!could_serve(bag, queue, newcomer))
        return;
    /* Between two equal sums no waiter acted, so what is read there is of one moment. */
    uint64_t sum = sum_at_rest(bag, queue, newcomer);
    if (!sum || !could_serve(bag, queue, newcomer) || sum != sum_at_rest(bag, queue, newcomer))
        return;
    if (count(bag, serial) && sum != sum_at_rest(bag, queue, newcomer))
        sb_take_back_rescues(bag, serial);
}

void sb_count_missing_futex_wake(const struct sb_bag *bag, uint32_t cell)
{
    struct sb_cell *woken = sb_cell_at(bag, cell);
    uint32_t serial = sb_rescue_serial(bag);
    uint32_t signal = atomic_load(&woken->signal);
    if (sb_signal_state(signal) != SB_WOKEN || atomic_load(&woken->has_waker) ||
        atomic_load(&woken->futex_woken_on) == signal || atomic_load(&woken->signal) != signal)
        return;
    if (count(bag, serial) && atomic_load(&woken->futex_woken_on) == signal) /* (R) */
        sb_take_back_rescues(bag, serial);
}
