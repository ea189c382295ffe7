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
    pthread_attr_setsigmask_np(&attributes, &all);
    int rc = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return rc;
}
