/*
 * Finds processes that wait on each other. A cycle alone is no deadlock, since any of a pool's
 * holders may return a slot. So suppose that every waiter is stuck, and with it all that its
 * process holds; release those whom the remaining slots could serve; and repeat. What is left is
 * stuck.
 */
#ifndef SB_DOCTOR_DEADLOCKS_H
#define SB_DOCTOR_DEADLOCKS_H

#include "client/cli/report.h"

void doctor_check_deadlocks(const struct reports *reports);

#endif
