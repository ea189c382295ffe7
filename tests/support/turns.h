/* Making a worker of harness.h one that is given turns. */
#ifndef TEST_TURNS_H
#define TEST_TURNS_H

#include "tests/support/harness.h"

#define TURN_HOLD_NS (5 * SB_US) /* counts as a request, and is far less than a turn */
#define TURN_EARNING_ROUNDS 80   /* of coming straight back, which is more than enough */

/* With no other worker's help: it comes straight back for a free slot, past a cell of its own. */
void earn_turns_quickly(struct worker *worker);

#endif
