/* SPDX-License-Identifier: MIT */
/*
 * A contest measures its contenders in turn, round after round, so that a change in the machine's
 * speed reaches them all alike, and prints the medians.
 */
#ifndef BENCH_CONTEST_H
#define BENCH_CONTEST_H

#include <stddef.h>

#define MAX_FIGURES 5

struct contender {
    const char *name;
    const char *absence;        /* why it cannot run, or NULL */
    void *subject;              /* the benchmark's own */
    double median[MAX_FIGURES]; /* the result; NAN if it is absent */
};

struct contest {
    const char *title;
    const char *figures[MAX_FIGURES]; /* their headings */
    unsigned rounds;
    /* One round of one contender. */
    void (*measure)(void *subject, const void *conditions, double figures[]);
    const void *conditions; /* the benchmark's own */
};

/* If not zero, the number of rounds in every contest. */
extern unsigned forced_rounds;

void contest_run(const struct contest *contest, struct contender contenders[], size_t count);

#endif
