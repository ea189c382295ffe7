#include "client/lib/thread.h"

#include <signal.h>

#define STACK_SIZE ((size_t)256 * 1024)

int sb_start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all;
    sigfillset(&all);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    sigset_t own;
    pthread_sigmask(SIG_SETMASK, &all, &own); /* for the thread to inherit */
    int rc = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &own, NULL);
    pthread_attr_destroy(&attributes);
    return rc;
}
