/* SPDX-License-Identifier: MIT */
/*
 * A comparison measures its candidates in turn, round after round, so that a change in the
 * machine's speed reaches them all alike, and prints the medians.
 */
#ifndef BENCH_COMPARISON_H
#define BENCH_COMPARISON_H

#include <stdbool.h>
#include <stddef.h>

#define MAX_FIGURES 5

struct candidate {
    const char *name;
    const char *why_absent;     /* why it cannot run, or NULL */
    void *subject;              /* the benchmark's own */
    double median[MAX_FIGURES]; /* the result; NAN if it is absent */
    bool is_slotbag;            /* so the baseline measures it too, if there is one */
    /* The median of each round's figure over the baseline's in that round; NAN if there is none. */
    double over_baseline[MAX_FIGURES];
};

struct comparison {
    const char *title;
    const char *figures[MAX_FIGURES]; /* their headings; one without is not printed */
    unsigned rounds;
    /* One round of one candidate. */
    void (*measure)(void *subject, const void *conditions, double figures[]);
    const void *conditions; /* the benchmark's own */
};

/* If not zero, the number of rounds in every comparison. */
extern unsigned forced_rounds;

void comparison_run(const struct comparison *comparison, struct candidate candidates[],
                    size_t count);

#endif
