/* The busy children of a soak, and their faults. */
#ifndef TEST_SOAK_WORKERS_H
#define TEST_SOAK_WORKERS_H

#include "tests/support/soak.h"
#include "tests/support/tracker.h"

/* Each worker calls `work`, which never returns, with random numbers of its own in `*rng`. */
void prepare_workers(size_t count, struct rng *rng, struct tracker *tracker,
                     void (*work)(size_t worker));

void start_worker(size_t worker);
void end_worker(size_t worker);
void end_workers(void);
void continue_workers(void);

/* These two choose at random. A killed worker is replaced. */
void kill_worker(void);
void stop_worker(void);

/* Between faults. After a random time it may continue the workers, the daemon or both. */
void pause_and_resume(uint32_t longest_us);

/* Until each worker's count has gone up. */
void await_workers(const _Atomic uint64_t counts[]);

#endif
