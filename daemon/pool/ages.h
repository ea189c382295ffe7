/* The ages of a pool's leases and waits, and the histogram of how long leases lasted. */
#ifndef SB_POOL_AGES_H
#define SB_POOL_AGES_H

#include "common/clock.h"
#include "daemon/pool/age.h"
#include "shm/bag.h"

#define SWEEP_INTERVAL_NS (200 * SB_MS)

struct ages {
    const int *member_table;
    const char *pool_name; /* they are stored under it, for the next daemon */
    struct age *leases; /* by slot */
    struct age *waits;  /* by cell */
    uint32_t lease_room;
    uint32_t wait_room;
    int64_t sampled_ns;
};

/* Scans the words and the cells. It writes nothing but these statistics. */
void ages_sample(struct ages *ages, const struct sb_bag *bag, int64_t now);

static inline int64_t ages_held_ns(const struct ages *ages, uint32_t index, struct sb_word word,
                                   int64_t now)
{
    return index < ages->lease_room ? age_ns(&ages->leases[index], word.generation, now) : 0;
}

static inline int64_t ages_waited_ns(const struct ages *ages, uint32_t cell, uint64_t ticket,
                                     int64_t now)
{
    return cell < ages->wait_room ? age_ns(&ages->waits[cell], ticket, now) : 0;
}

#endif
