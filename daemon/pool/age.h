/*
 * How the daemon learns a duration at no cost to the fast path: it sees the same generation, or
 * the same ticket, on successive scans. The age is short by at most the time between two scans.
 */
#ifndef SB_POOL_AGE_H
#define SB_POOL_AGE_H

#include <stdbool.h>
#include <stdint.h>

struct age {
    uint64_t id;      /* a slot's generation, or a waiter's ticket */
    int64_t since_ns; /* when it was first seen; 0 if nothing has been */
};

/* True if the id was seen before. Otherwise its age starts now. */
static inline bool age_observe(struct age *age, uint64_t id, int64_t now)
{
    if (age->since_ns && age->id == id)
        return true;
    *age = (struct age){id, now};
    return false;
}

static inline int64_t age_ns(const struct age *age, uint64_t id, int64_t now)
{
    return age->since_ns && age->id == id ? now - age->since_ns : 0;
}

#endif
