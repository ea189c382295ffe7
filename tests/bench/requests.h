/* SPDX-License-Identifier: MIT */
/*
 * Worker processes that make requests of a server, one at a time each, for one round.
 *
 * A request's time includes any wait for a connection. The percentile is over requests, so it hides
 * a long wait that comes once in more than a hundred of them; the worst shows that. Fairness is the
 * requests of the worker that made fewest over those of the one that made most.
 */
#ifndef BENCH_REQUESTS_H
#define BENCH_REQUESTS_H

#include "peer.h"

enum {
    REQUESTS_A_SECOND,
    REQUEST_P99_MS,
    REQUEST_WORST_MS,
    REQUEST_FAIRNESS,
};

/* The headings of a comparison whose `measure` is measure_requests(). */
#define REQUEST_FIGURES                                                                            \
    {                                                                                              \
        [REQUESTS_A_SECOND] = "requests/s", [REQUEST_P99_MS] = "99th pct., ms",                    \
        [REQUEST_WORST_MS] = "worst, ms", [REQUEST_FAIRNESS] = "fairness",                         \
    }

/* One way to reach a server. Both functions run in a forked worker, on its own copy of `state`. */
struct requester {
    void (*join)(void *state);
    void (*request)(void *state);
    void *state;
};

/* A comparison's `measure`: its subjects are requesters, and its conditions are a workload. */
void measure_requests(void *requester, const void *workload, double figures[]);

#endif
