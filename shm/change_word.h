/* The one step that slot.c and offer.c share. */
#ifndef SB_SHM_CHANGE_WORD_H
#define SB_SHM_CHANGE_WORD_H

#include "shm/bag.h"

/* A CAS that succeeds even if WANTED was set meanwhile. Every caller may drop or renew that bit. */
static inline bool sb_change_word(const struct sb_bag *bag, uint32_t index, uint64_t from,
                                  uint64_t to)
{
    uint64_t seen = from;
    if (atomic_compare_exchange_strong(sb_word_at(bag, index), &seen, to))
        return true;
    return seen == (from | SB_WANTED) &&
           atomic_compare_exchange_strong(sb_word_at(bag, index), &seen, to);
}

#endif
