#include "client/lib/fork_guard.h"

#include "client/lib/linkage.h"

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
/* Counted here, since a child cannot unlock a recursive mutex that its parent's thread locked. */
static SB_THREAD_LOCAL unsigned depth;

void sb_fork_guard_lock(void)
{
    if (depth++ == 0)
        pthread_mutex_lock(&guard);
}

void sb_fork_guard_unlock(void)
{
    if (--depth == 0)
        pthread_mutex_unlock(&guard);
}

__attribute__((constructor(101))) static void guard_forks(void)
{
    pthread_atfork(sb_fork_guard_lock, sb_fork_guard_unlock, sb_fork_guard_unlock);
}
