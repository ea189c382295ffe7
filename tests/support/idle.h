/* Knowing that processes have nothing left to do: what has not happened by then never will. */
#ifndef TEST_IDLE_H
#define TEST_IDLE_H

#include "tests/support/sandbox.h"

/* True if it is off the run queue: asleep, or stopped. */
bool is_off_cpu(pid_t pid);

/*
 * Returns at a moment when none of them runs, so none can be about to wake another. Unless
 * `surely`, one that was preempted on its way into a sleep that it will skip may be mistaken.
 */
void await_idle(const pid_t pids[], size_t count, bool surely);

/* Between two polls of what takes microseconds. Fails once the time has come. */
void pause_briefly(int64_t give_up_ns, const char *awaited);

/* When its sleep on a futex would end, by the clock that it reads; else SB_NEVER. */
int64_t futex_deadline_ns(pid_t pid);

#endif
