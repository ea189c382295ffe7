/*
 * The periodic look at each pool that has members. It finds what raises no event (an exec, a dead
 * thread without probes, damage), and learns how long slots have been held by seeing the same
 * generation again, which costs the fast path nothing.
 */
#ifndef SB_POOL_SWEEP_H
#define SB_POOL_SWEEP_H

#include "daemon/pool/pool.h"

/* Sweeps go on by themselves for as long as any pool has a member. */
void sweep_soon(void);

/* Brings the pool and its sightings up to date. */
void sweep(struct pool *pool);

/* How long this lease, or this cell's wait, has been seen. */
int64_t sweep_held_ns(const struct pool *pool, uint32_t index, uint64_t word, int64_t now);
int64_t sweep_waited_ns(const struct pool *pool, uint32_t cell, uint64_t ticket, int64_t now);

#endif
