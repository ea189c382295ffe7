/* Critical sections, which a fork or a cancellation must not leave half done. */
#ifndef SB_LIB_FORK_GUARD_H
#define SB_LIB_FORK_GUARD_H

#include <pthread.h>

/* A mutex that fork() waits for. It nests. */
void sb_fork_guard_lock(void);
void sb_fork_guard_unlock(void);

/* Disables the thread's cancellation until the end of the scope. */
#define SB_NO_CANCEL                                                                               \
    __attribute__((cleanup(sb_restore_cancel))) int cancel_state = 0;                              \
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state)

static inline void sb_restore_cancel(const int *state)
{
    pthread_setcancelstate(*state, NULL);
}

#endif
