#include "client/fork_guard.h"

#include <pthread.h>

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;

void sb_fork_guard_lock(void)
{
    pthread_mutex_lock(&guard);
}

void sb_fork_guard_unlock(void)
{
    pthread_mutex_unlock(&guard);
}

__attribute__((constructor(101))) static void guard_forks(void)
{
    pthread_atfork(sb_fork_guard_lock, sb_fork_guard_unlock, sb_fork_guard_unlock);
}
