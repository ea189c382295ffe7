/* What tests set a scene with: shared memory, a daemon that stays down, and more for actors to do.
 */
#ifndef TEST_PROPS_H
#define TEST_PROPS_H

#include <pthread.h>

#include "tests/support/actor.h"

/* Zeroes that the test shares with the actors that it starts afterwards. */
void *memory_for_actors(size_t size);

/* From now on clients leave it to the test to start a daemon. */
void supervise_daemon(void);

/*
 * Keeps the lock of every member of the pool from coming free, as if the kernel were slow to
 * take their address spaces apart, until release_member_locks().
 */
int prolong_member_locks(const char *pool);
void release_member_locks(int locks);

pthread_t thread_running(void *(*body)(void *), void *argument);
void *thread_result(pthread_t thread);
/* For a thread that only has to exist. */
void *thread_idles(void *unused);

actor_step step_use_handle;  /* a pool that the test had open when it started the actor */
actor_step step_rename;      /* its comm */
actor_step step_fill;        /* its newest buffer, with this byte */
actor_step step_is_filled;   /* the same; gives -EBADMSG if it is not */
actor_step step_add_threads; /* this many, which idle */
actor_step step_exit;        /* with this status; there is no report */

#endif
