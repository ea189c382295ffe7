/* The flags by which a waker shows that a wake-up is late, and not lost. See rescue.h. */
#ifndef SB_SHM_WAKER_H
#define SB_SHM_WAKER_H

#include "shm/bag.h"

/* sb_header.latest_rescues: | serial 32 | a bit for each recent one that stands, newest last | */
#define SB_SERIAL_SHIFT 32

/* Whether a waker is under way to this queue's receivers, or with SB_NONE to the borrowers. */
static inline _Atomic uint8_t *sb_waker_flag(const struct sb_bag *bag, uint32_t queue)
{
    return &sb_header(bag)->waking[queue == SB_NONE ? 0 : 1 + sb_min(queue, SB_LINES)];
}

/* Release: pairs with the loads in rescue.c, which see the wake-up once they see a flag cleared. */
static inline void sb_set_flag(_Atomic uint8_t *flag, bool value)
{
    atomic_store_explicit(flag, value, memory_order_release);
}

/* How many rescues have been counted, those taken back included. A waker reads it as it begins. */
static inline uint32_t sb_rescue_serial(const struct sb_bag *bag)
{
    return (uint32_t)(atomic_load(&sb_header(bag)->latest_rescues) >> SB_SERIAL_SHIFT);
}

void sb_take_back_rescues(const struct sb_bag *bag, uint32_t since_serial);

/* A thread that may have to wake a borrower. It announces that before each change that it makes. */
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

#endif
