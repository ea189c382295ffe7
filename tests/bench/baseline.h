/* SPDX-License-Identifier: MIT */
/*
 * Another build of slotbag, as one more peer. $BASELINE names a checkout in which `make` has run.
 *
 * For each benchmark that wants it, this program starts a copy of itself with that build's library,
 * daemon and commands. The copy runs the same benchmark, but prints nothing, and measures a
 * candidate only when it is asked to. So both builds are timed by the same code, in turn.
 *
 * The copy is bench-calls, which is built without the header's inline code, since an older library
 * lacks what that code needs. So a baseline is always timed through plain calls.
 */
#ifndef BENCH_BASELINE_H
#define BENCH_BASELINE_H

#include <stdbool.h>
#include <stddef.h>

/* In the harness. Without $BASELINE, or if it is linked statically, no copy is started. */
void baseline_start(const char *benchmark);
void baseline_finish(void);
bool baseline_is_running(void);

/* One comparison. The first of these waits until the copy has set up its candidates. */
void baseline_begin_comparison(void);
void baseline_measure(size_t candidate, double figures[]);
void baseline_end_comparison(void);

/* In the copy. */
void baseline_become_copy(void);
bool baseline_is_this_process(void);

/* Sends the last candidate's figures, and waits for the next. False at the comparison's end. */
bool baseline_next_candidate(const double figures[], size_t *candidate);

#endif
