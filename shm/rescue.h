/*
 * Counting lost wake-ups, which bounded sleeps would otherwise hide. Nothing depends on the count.
 *
 * Whoever is about to look without having been woken checks first, and counts a rescue if
 *
 *   a sleeper could be served, though all in its line are asleep and no waker is under way; or
 *   a cell is WOKEN, though its waker has finished without making the system call.
 *
 * The tempting test is "my timer fired and I found a slot". But the slot may be waiting for a
 * waker that was preempted, a waiter that is slow to claim it, or one that has yet to patrol as it
 * leaves. Those are late, not lost, so each leaves a sign:
 *
 *   a waiter   is asleep only from the end of a look that found too little, and keeps its cell
 *              until the end of its patrol
 *   a waker    sets a flag from before it changes the word or the signal until it has woken someone
 *
 * The flags are plain stores, made only when there is somebody to wake, and wakers share them. So
 * one can be missing, and a waker that ends takes back what was counted since it began.
 *
 * A loss is not seen while a sign excuses it, nor if a real wake-up makes up for it first.
 *
 * Orderings (R): a rescuer counts, then reads the cells again. A waker changes a cell, then reads
 * the count. All four steps are sequentially consistent, so one of the two takes the count back.
 */
#ifndef SB_RESCUE_H
#define SB_RESCUE_H

#include "shm/bag.h"

/* Whether a waker is under way to this queue's receivers, or with SB_NONE to the borrowers. */
static inline _Atomic uint8_t *sb_waker_flag(const struct sb_bag *bag, uint32_t queue)
{
    return &sb_header(bag)->waking[sb_min(queue, SB_MAX_QUEUES)];
}

/* Release: pairs with the loads in rescue.c, which see the wake-up once they see a flag cleared. */
static inline void sb_set_flag(_Atomic uint8_t *flag, bool value)
{
    atomic_store_explicit(flag, value, memory_order_release);
}

/* How many rescues have been counted, those taken back included. A waker reads it as it begins. */
static inline uint32_t sb_rescue_serial(const struct sb_bag *bag)
{
    return (uint32_t)(atomic_load(&sb_header(bag)->latest_rescues) >> 32);
}

void sb_take_back_rescues(const struct sb_bag *bag, uint32_t since_serial);

/* One who may have to wake a borrower. It announces that before each change that it makes. */
struct sb_waker {
    uint32_t serial;
    bool announced;
};

static inline struct sb_waker sb_waker_begin(const struct sb_bag *bag)
{
    return (struct sb_waker){.serial = sb_rescue_serial(bag)};
}

static inline void sb_waker_announce(const struct sb_bag *bag, struct sb_waker *waker)
{
    sb_set_flag(sb_waker_flag(bag, SB_NONE), true);
    waker->announced = true;
}

static inline void sb_waker_end(const struct sb_bag *bag, struct sb_waker waker)
{
    if (waker.announced)
        sb_set_flag(sb_waker_flag(bag, SB_NONE), false);
    if (sb_rescue_serial(bag) != waker.serial)
        sb_take_back_rescues(bag, waker.serial);
}

/* `newcomer` is the caller's cell if this is its first look, or SB_NONE. */
void sb_count_missing_signal(const struct sb_bag *bag, uint32_t queue, uint32_t newcomer);
void sb_count_missing_call(const struct sb_bag *bag, uint32_t cell);

#endif
