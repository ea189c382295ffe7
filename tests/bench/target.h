/* SPDX-License-Identifier: MIT */
/* The targets, gathered from the benchmarks for one table at the end of the run. */
#ifndef BENCH_TARGET_H
#define BENCH_TARGET_H

/* Names the benchmark that the next targets belong to. */
void targets_begin(const char *benchmark);

/* A value of NAN, which is what an absent candidate leads to, is shown as not measured. */
void target_at_least(const char *what, double value, double bound);
void target_at_most(const char *what, double value, double bound);

/* The verdict is on the bound, and the aim is shown beside it. A bound of NAN leaves only the aim.
 */
void target_with_aim(const char *what, double value, double bound, double aim);

/* A figure that belongs beside a target, but has none. NAN is left out. */
void target_report(const char *what, double value);

void targets_print(void);

#endif
