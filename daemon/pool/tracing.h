/*
 * The daemon's USDT probes, and the gate at which a tracer meets new members.
 *
 * A member may bring a file that the tracer has not attached to, and wait a moment later. So a
 * tracer read-locks every byte of the daemon's directory, and a process whose PID is a locked byte
 * is told to ask again. The tracer hears of it by a probe, attaches, and unlocks that byte. Its
 * death unlocks them all. Without a tracer, each function here costs the load of a semaphore.
 */
#ifndef SB_POOL_TRACING_H
#define SB_POOL_TRACING_H

#include "daemon/pool/member.h"

/* True if the process should ask again to join. */
bool tracing_holds_back(const char *pool, pid_t pid);

/* It has joined, or has become another process. */
void tracing_member(struct member *member);

/* Before its cell is vacated. */
void tracing_dead_waiter(const struct pool *pool, uint32_t cell, struct sb_cell_owner who);
void tracing_reclaim(const struct pool *pool, uint32_t index, uint32_t member);
/* `tid` is 0 for the whole process. */
void tracing_death(const struct member *member, uint32_t tid, const char *manner, uint32_t held);

#endif
