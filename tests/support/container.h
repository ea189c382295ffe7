/* Namespaces of a test's own. */
#ifndef TEST_CONTAINER_H
#define TEST_CONTAINER_H

#include <linux/sched.h> /* CLONE_NEWTIME, for glibc 2.34 */
#include <sched.h>

#include "tests/support/child.h"

/*
 * Carries on in a child, since only children enter a PID or time namespace. Gives the child's PID
 * as it was seen from outside, or a negative errno.
 */
int enter_namespaces(int kinds);

/* Skips the test if it cannot have them. */
struct child child_in(int kinds);

/* As the first process of a PID namespace with its own /proc, which no stray signal can leave. */
void run_as_init(child_step *step, long argument);

#endif
