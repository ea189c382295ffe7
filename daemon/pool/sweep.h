/*
 * The periodic check of each pool that has members, or is shut. It finds what raises no event: an
 * exec, a dead thread where there are no probes, damage, and a shut pool that can be made anew.
 */
#ifndef SB_POOL_SWEEP_H
#define SB_POOL_SWEEP_H

#include "daemon/pool/pool.h"

/* Sweeps go on by themselves for as long as any pool needs them. */
void sweep_soon(void);

void sweep(struct pool *pool);

#endif
