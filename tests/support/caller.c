#include "tests/support/caller.h"

#include <sys/syscall.h>

#include "tests/support/threads.h"

void caller_start(struct caller *caller, void *(*body)(void *))
{
    caller->thread = thread_running(body, caller);
}

int caller_finish(struct caller *caller)
{
    thread_result(caller->thread);
    return caller->rc;
}

int caller_run(struct caller *caller, void *(*body)(void *))
{
    caller_start(caller, body);
    return caller_finish(caller);
}

void caller_cancel(struct caller *caller)
{
    assert_int_equal(pthread_cancel(caller->thread), 0);
    assert_ptr_equal(thread_result(caller->thread), PTHREAD_CANCELED);
}

void await_start(struct caller *caller)
{
    if (caller->together)
        pthread_barrier_wait(caller->together);
}

void *borrows(void *argument)
{
    struct caller *caller = argument;
    await_start(caller);
    caller->rc = slotbag_borrow(caller->pool, -1, &caller->lease);
    return NULL;
}

void *takes_local(void *argument)
{
    struct caller *caller = argument;
    const struct slotbag_lease *local = NULL;
    caller->rc = slotbag_local(caller->pool, -1, &local);
    if (caller->rc == 0)
        caller->lease = *local;
    caller->tid = gettid();
    caller->holding = true;
    return NULL;
}

_Noreturn void *takes_local_and_idles(void *caller)
{
    takes_local(caller);
    for (;;) {
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = SB_MS}, NULL);
        pthread_testcancel();
    }
}
