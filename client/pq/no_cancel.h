/* A thread that was cancelled inside a call would leave a slot held, with a lease that nobody has.
 */
#ifndef SB_PQ_NO_CANCEL_H
#define SB_PQ_NO_CANCEL_H

#include <pthread.h>

static inline int forbid_cancel(void)
{
    int state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    return state;
}

static inline void allow_cancel(const int *state)
{
    pthread_setcancelstate(*state, NULL);
}

/* Until the end of the scope. */
#define NO_CANCEL __attribute__((cleanup(allow_cancel), unused)) int cancel_state = forbid_cancel()

#endif
