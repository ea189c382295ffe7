/* SPDX-License-Identifier: MIT */
/* The time that commands and processes take. */
#ifndef BENCH_COST_H
#define BENCH_COST_H

#include <stdint.h>
#include <sys/types.h>

/* From its spawn to its exit, which must be a success. */
int64_t time_command(const char *const argv[]);

int64_t own_cpu_ns(pid_t pid);
/* Of these processes and their living children. */
int64_t cpu_ns(const pid_t pids[], unsigned count);

#endif
