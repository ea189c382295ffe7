/*
 * The daemon's USDT probes, and the gate that holds a joining process until a tracer has attached.
 *
 * A member may bring a file that the tracer has not attached to, and wait a moment later. So a
 * tracer read-locks every byte of the daemon's directory, and a process whose PID is a locked byte
 * is told to ask again. The tracer hears of it by a probe, attaches, and unlocks that byte. Its
 * death unlocks them all. Without a tracer, each function here costs the load of a semaphore.
 */
#ifndef SB_API_TRACING_H
#define SB_API_TRACING_H

#include "daemon/pool/pool.h"

/* True if the process should ask again to join. */
bool tracing_holds_back(const char *pool, pid_t pid);

void tracing_member(struct member *member);
void tracing_dead_waiter(struct member *member, uint32_t cell, struct sb_cell_owner who);
void tracing_reclaim(struct member *holder, uint32_t index);
/* `tid` is 0 for the whole process. */
void tracing_death(const struct member *member, uint32_t tid, const char *manner, uint32_t held);

#endif
