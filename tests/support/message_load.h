/*
 * Random traffic for the soak, through a pool with FOUR_QUEUES. A buffer is sent to the first
 * queue, or to the first two; and from the second to the third, or to the last two. On the way it
 * may be put back, failed, sent again from the dead letters, or handed to another worker.
 */
#ifndef TEST_MESSAGE_LOAD_H
#define TEST_MESSAGE_LOAD_H

#include "tests/support/messages.h"
#include "tests/support/random.h"
#include "tests/support/tracker.h"

#define MESSAGE_LOAD_WORKERS 6
#define MESSAGE_LOAD_LOSSY TO(FOURTH) /* it is purged now and then */

/* For the last ticket of each worker, in shared memory. */
struct message_load_tickets;
struct message_load_tickets *message_load_open_tickets(void);

struct message_load {
    struct slotbag *pool;
    struct tracker *tracker;
    size_t tracked_as;
    struct message_load_tickets *tickets;
    size_t worker;
    struct rng *rng;
};

/* Moves one buffer one step. It waits for a millisecond at most, and gives false if it got none. */
bool message_load_step(const struct message_load *load);

/* Takes up every ticket, and consumes all that is queued. */
void message_load_drain(const struct message_load *load);

#endif
