/* Borrowing when the hints found nothing, borrowing several, and receiving: scan, claim, wait. */
#ifndef SB_LIB_ACQUIRE_H
#define SB_LIB_ACQUIRE_H

#include "client/lib/lease.h"
#include "shm/wait.h"

/* Checks the arguments, and joins if this is a forked child. */
int sb_check_borrow(struct slotbag *pool, size_t n, int timeout_ms);
int sb_check_queue(struct slotbag *pool, int queue);

/* `queue` is SB_NONE to borrow. */
int sb_acquire(struct slotbag *pool, uint32_t n, uint32_t queue, int timeout_ms,
               struct slotbag_lease leases[], const struct sb_interrupt *interrupt);
/* The same, for a scanner from sb_scanner_for() that may have been given picks. */
int sb_acquire_as(struct slotbag *pool, struct sb_scanner scanner, int timeout_ms,
                  struct slotbag_lease leases[], const struct sb_interrupt *interrupt);

/*
 * In a pipeline the next message or slot is often microseconds away. So in a pool with queues this
 * spins that long and then yields once, for as long as each pays. In other pools it only yields, if
 * the last wait was short. True if there may be something to claim.
 */
bool sb_spin_for(struct slotbag *pool, uint32_t queue);

/* The steps of sb_acquire(), for a pollable request. `thread` is 0 if no one thread waits. */
struct sb_scanner sb_scanner_for(struct slotbag *pool, uint32_t n, uint32_t queue);
int sb_join_line(struct slotbag *pool, struct sb_wait *wait, int timeout_ms, pid_t thread);
/* -EAGAIN says to sleep. With no leases it claims nothing, and 0 says that it could have. */
int sb_try_in_line(struct slotbag *pool, struct sb_wait *wait, struct slotbag_lease leases[]);
/* Ends a borrow or receive that got nothing: sees that a daemon runs, and sets the message. */
int sb_fail_acquire(struct slotbag *pool, const struct sb_scanner *scanner, int rc, int timeout_ms);

#endif
