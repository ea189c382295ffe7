/* Reading the wait list (cell.h), for the two modules that choose among its waiters. */
#ifndef SB_SHM_WAIT_LIST_H
#define SB_SHM_WAIT_LIST_H

#include "shm/bag.h"

#define SB_WORK_PER_WAKE 256 /* a wake-up costs about as much as reading this many cells */

/* Set in the ticket of every waiter but a nested job, which therefore goes first. */
#define SB_ORDINARY_TICKET (UINT64_C(1) << 62)

static inline uint32_t sb_cell_high_water(const struct sb_bag *bag)
{
    return sb_min(atomic_load(&sb_header(bag)->cell_high_water), SB_MAX_WAITERS);
}

/* Walks the cells that are on the wait list. */
struct list_walk {
    const _Atomic uint64_t *wait_list;
    uint32_t rows;
    uint32_t row;
    uint64_t bits;
    uint32_t cell;
};

static inline struct list_walk walk_list(const struct sb_bag *bag)
{
    return (struct list_walk){.wait_list = sb_header(bag)->wait_list,
                              .rows = sb_cell_high_water(bag) / 64};
}

static inline bool walk_next(struct list_walk *walk)
{
    while (!walk->bits) {
        if (walk->row == walk->rows)
            return false;
        walk->bits = atomic_load(&walk->wait_list[walk->row++]);
    }
    walk->cell = (walk->row - 1) * 64 + (uint32_t)__builtin_ctzll(walk->bits);
    walk->bits &= walk->bits - 1;
    return true;
}

#endif
