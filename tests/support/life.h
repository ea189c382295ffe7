/* What the tests of pools with a lifecycle have in common. */
#ifndef TEST_LIFE_H
#define TEST_LIFE_H

#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/launch.h"
#include "tests/support/props.h"

/* Waits for a slot, or fails. */
struct slotbag_lease borrowed(struct slotbag *pool);

/* Short borrows time out, and before long their error has these words. */
void expect_timeout_for(struct slotbag *pool, const char *cause);

/* Kills it, and returns once another has adopted the pools. */
void restart_daemon(void);

actor_step step_discard; /* its newest lease */

#endif
