/* SPDX-License-Identifier: MIT */
/* Borrow and return by one worker, in pools that differ by their settings. */
#ifndef BENCH_NAMED_POOL_H
#define BENCH_NAMED_POOL_H

#include "daemon.h"

#define SETTINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

struct named_pool {
    const char *name;
    const char *title;
    const char *const *settings;
    const struct daemon *daemon;
    struct slotbag *pool; /* the worker's */
};

/* A comparison's `measure`, for a named_pool and a workload. Its figure is ns a cycle. */
void measure_cycle(void *subject, const void *workload, double figures[]);

#endif
