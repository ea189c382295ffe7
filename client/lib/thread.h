/* Starting a thread of the library's own. */
#ifndef SB_LIB_THREAD_H
#define SB_LIB_THREAD_H

#include <pthread.h>

/* As pthread_create(), with every signal blocked: the program does not expect it to take any. */
int sb_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

#endif
