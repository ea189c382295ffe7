/* Workers, as threads or as children, that borrow in every way and notice a slot with two holders.
 */
#ifndef TEST_WORKLOAD_H
#define TEST_WORKLOAD_H

#include "tests/support/child.h"

#define WORKLOAD_WORKERS 6
#define WORKLOAD_SLOTS 3

struct workload {
    _Atomic bool over;
    _Atomic uint32_t workers;
    _Atomic uint64_t grants[WORKLOAD_WORKERS];
    _Atomic bool taken[WORKLOAD_SLOTS];
    struct child children[WORKLOAD_WORKERS];
};

/* Makes the pool "busy", whose buffers each count their grants. */
struct workload *workload_prepare(const char *fairness);

/* One worker, until `over`: 0, -EALREADY for a slot that had a holder, or a call's failure. */
int workload_run(struct workload *workload, struct slotbag *pool);

void workload_start_children(struct workload *workload);
void workload_stop_children(struct workload *workload);

/* Returns when each worker has had this many more grants. */
void workload_await(struct workload *workload, uint64_t grants);

/* After the workers have ended: the pool is whole, and no write to a buffer was lost. */
void workload_check(struct workload *workload);

#endif
