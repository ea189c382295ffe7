/*
 * The instructions that a process went through, and a quick way back to any of them. Stepping to
 * each of N costs N^2 / 2 traps. But a breakpoint gets to the next visit of an address in one, so a
 * replay hops from breakpoint to breakpoint, and pays only for the turns of loops.
 */
#ifndef TEST_RECORDING_H
#define TEST_RECORDING_H

#include "tests/support/stepper.h"

#define RECORDING_LIMIT 200000

/*
 * Each call names `code`: the part of the process whose path is the same in every run. Addresses
 * count from its start, and whatever lies outside is only ever stepped through.
 */
struct recording {
    size_t length;
    struct recording_step {
        uintptr_t offset;
        bool in_code;
        size_t first_after; /* from this step on, this is the first visit to its address */
    } steps[RECORDING_LIMIT];
};

/* Adds the instruction at which the process is. */
void recording_add(struct recording *recording, const struct stepper *stepper, struct extent code);

/* Takes a process that is at step `from` to step `to`. False if it went another way. */
bool recording_replay(const struct recording *recording, struct stepper *stepper,
                      struct extent code, size_t from, size_t to);

#endif
