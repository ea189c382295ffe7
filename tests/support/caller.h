/* A caller is a thread that calls the library for a test, and keeps the result. */
#ifndef TEST_CALLER_H
#define TEST_CALLER_H

#include "tests/support/threads.h"
#include "tests/support/workload.h"

/* A thread's arguments and results. Only the main thread may assert. */
struct caller {
    struct slotbag *pool;
    struct workload *workload;
    pthread_barrier_t *together;
    struct slotbag_lease lease;
    _Atomic bool holding;
    int rc;
    pthread_t thread;
    pid_t tid;
};

void caller_start(struct caller *caller, void *(*body)(void *));
int caller_finish(struct caller *caller);
int caller_run(struct caller *caller, void *(*body)(void *));
void caller_cancel(struct caller *caller);
/* In the thread: waits at `together`, if that is set. */
void await_start(struct caller *caller);

/* Bodies for a caller. */
void *borrows(void *argument);
void *takes_local(void *argument);

/* ThreadSanitizer sees no more locks in a thread that is cancelled inside pause() or the like. */
_Noreturn void *takes_local_and_idles(void *caller);

#endif
