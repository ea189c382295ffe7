/* Threads in a test or in one of its children. */
#ifndef TEST_THREADS_H
#define TEST_THREADS_H

#include <pthread.h>

#include "tests/support/child.h"

pthread_t thread_running(void *(*body)(void *), void *argument);
void *thread_result(pthread_t thread);
/* For a thread that only has to exist. */
void *thread_idles(void *unused);

/* Ends the calling thread behind libc's back: no destructor runs. */
void vanish(int unused);

child_step step_add_threads; /* this many, which idle */

#endif
