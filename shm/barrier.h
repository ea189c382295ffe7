/* A memory barrier in the running threads of other processes; seat.h says what for. */
#ifndef SB_SHM_BARRIER_H
#define SB_SHM_BARRIER_H

#include <stdbool.h>

/*
 * Only a registered process is sure to pass the barrier, so no other may own a seat. The first call
 * takes microseconds in a process with one thread, and up to tens of milliseconds in one with more.
 * A forked child inherits the registration.
 */
bool sb_barrier_register(void);

/* False if the kernel refuses, as under a seccomp filter, or if it is forbidden. */
bool sb_barrier_all_threads(void);

/*
 * For a process whose filter would kill it for the call: any value but this one forbids it. The
 * environment is read at the first call of any of these.
 */
#define SB_BIAS_VARIABLE "SLOTBAG_BIAS"
#define SB_BIAS_FORCED "always"
bool sb_barrier_is_forbidden(void);

/*
 * Does the same in 21 ms, with no special call. In two of the longest ticks every busy processor
 * takes an interrupt, and one that has no tick has emptied its store buffer many times over.
 */
void sb_barrier_by_waiting(void);

/* For spinning. */
static inline void sb_pause(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
