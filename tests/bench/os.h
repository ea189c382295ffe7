/* SPDX-License-Identifier: MIT */
/* Sleep, memory and files. Like the rest of the harness, these exit when they fail. */
#ifndef BENCH_OS_H
#define BENCH_OS_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/cleanup.h"
#include "common/clock.h"

#define CACHE_LINE 64
/* Processors fetch lines in pairs, so what must not be shared sits two lines apart. */
#define UNSHARED __attribute__((aligned(2 * CACHE_LINE)))

void sleep_ns(int64_t duration_ns);

/* Zeroed memory, for free(). */
void *allocate(size_t count, size_t size);

/* A string, for free(). */
char *format(const char *pattern, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory that forked children share. */
void *shared_alloc(size_t size);
void shared_free(void *memory);

/* Makes a fresh directory on tmpfs, and gives its path, for free(). */
char *scratch_create(void);
void scratch_remove(const char *path);

/* The storage that the files under path take up. */
int64_t scratch_bytes(const char *path);

/* The value after key, such as "VmRSS:", in /proc/PID/status. Valid until the next call. */
const char *process_status(pid_t pid, const char *key);

/* The path of something that was built beside this program, for free(), or NULL. */
char *find_built(const char *name);

#endif
