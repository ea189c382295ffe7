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

/*
 * Does for the calling thread what libc does as a thread ends, and lets it go on. The suite must
 * define pthread_key_create(), and tell this of each key.
 */
void note_thread_key(pthread_key_t key, void (*destructor)(void *));
void run_thread_destructors(void);

child_step step_add_threads; /* this many, which idle */

#endif
