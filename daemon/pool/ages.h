/* The ages of a pool's leases and waits, and the histogram of how long leases lasted. */
#ifndef SB_POOL_AGES_H
#define SB_POOL_AGES_H

#include "common/clock.h"
#include "daemon/pool/age.h"
#include "shm/bag.h"

#define SWEEP_INTERVAL_NS (200 * SB_MS)

struct ages {
    const char *pool_name;  /* they are stored under it, for the next daemon */
    struct age *leases;     /* by slot */
    struct age *waits;      /* by cell */
    struct age *references; /* from `reference_first` */
    uint32_t reference_first;
    uint32_t reference_room;
    uint32_t lease_room;
    uint32_t wait_room;
    int64_t sampled_ns;
    uint64_t salt; /* in every id, so that an age means nothing to another segment or clock */
};

/* Scans the words and the cells. It writes nothing but these statistics. */
void ages_sample(struct ages *ages, const struct sb_bag *bag, int64_t now);

void ages_free(struct ages *ages);

static inline int64_t ages_held_ns(const struct ages *ages, uint32_t index, struct sb_word word,
                                   int64_t now)
{
    uint32_t reference = index - ages->reference_first;
    if (reference < ages->reference_room)
        return age_ns(&ages->references[reference], word.generation ^ ages->salt, now);
    return index < ages->lease_room
               ? age_ns(&ages->leases[index], word.generation ^ ages->salt, now)
               : 0;
}

static inline int64_t ages_waited_ns(const struct ages *ages, uint32_t cell, uint64_t ticket,
                                     int64_t now)
{
    return cell < ages->wait_room ? age_ns(&ages->waits[cell], ticket ^ ages->salt, now) : 0;
}

#endif
