/* Makes a raw system call a cancellation point. Nothing else may run between these two. */
#ifndef SB_COMMON_CANCELLABLE_H
#define SB_COMMON_CANCELLABLE_H

#include <pthread.h>

#ifdef __GLIBC__

/* As glibc does for its own waits. */
static inline int sb_cancellable_begin(void)
{
    int type = 0;
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type); // NOLINT(cert-pos47-c)
    return type;
}

static inline void sb_cancellable_end(int begun)
{
    pthread_setcanceltype(begun, NULL);
}

#else

/*
 * musl 1.2.3 crashes in an asynchronous cancellation. But it signals the thread for a deferred one
 * too, which interrupts a call that has a timeout. If that comes just before, the timeout ends it.
 */
static inline int sb_cancellable_begin(void)
{
    pthread_testcancel();
    return 0;
}

static inline void sb_cancellable_end(int begun)
{
    (void)begun;
    pthread_testcancel();
}

#endif
#endif
