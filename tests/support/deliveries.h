/*
 * What has become of each message by its senders' and receivers' own account, in memory that a test
 * shares with its children. Like the tracker, it knows nothing of how the pool works.
 *
 * A buffer gets a number when it is first sent, and may then pass through each queue once. Its stay
 * in one queue is a *delivery*. A set of queues is a mask.
 */
#ifndef TEST_DELIVERIES_H
#define TEST_DELIVERIES_H

#include "tests/support/sandbox.h"

#define DELIVERY_BUFFERS 8
#define DELIVERY_QUEUES 4
#define TO(queue) (1U << (queue))
#define NO_QUEUE DELIVERY_QUEUES /* where a buffer that was borrowed comes from */

struct deliveries {
    uint32_t lossy; /* queues that may drop what they are sent */
    _Atomic uint32_t ended;
    _Atomic uint64_t sent;
    _Atomic uint64_t missing; /* their buffers were borrowed again before they were finished with */
    struct delivered_buffer {
        _Atomic uint64_t states[DELIVERY_QUEUES];
        _Atomic uint32_t sent_to[DELIVERY_QUEUES + 1]; /* by the queue that it came from */
    } buffers[DELIVERY_BUFFERS];
};

/* Counts what is missing of the buffer's last message: all of its queues must have had it, or none.
 */
void deliveries_note_borrow(struct deliveries *all, const struct slotbag_lease *lease);

/* Fails unless it was sent to this queue like this, or if it comes again without saying so. */
void deliveries_note_receive(struct deliveries *all, struct slotbag *pool,
                             const struct slotbag_lease *lease, int queue);
/* A receive has given -EPIPE, so nothing more may come. */
void deliveries_note_end(struct deliveries *all, int queue);

/* Before a return. This and the next two fail if a byte has changed since the buffer was sent. */
void deliveries_note_finished(struct deliveries *all, const struct slotbag_lease *lease, int queue);
/* Before anything after which the message may come again unmarked. */
void deliveries_note_put_back(struct deliveries *all, const struct slotbag_lease *lease, int queue);
/* Sends the whole buffer. After a failure the lease is as it was. */
int deliveries_send(struct deliveries *all, struct slotbag *pool, struct slotbag_lease *lease,
                    int from, uint32_t queues, int timeout_ms);
/* The same for a dead letter that goes to its own queue. */
int deliveries_send_again(struct deliveries *all, struct slotbag *pool, struct slotbag_lease *lease,
                          int queue, int timeout_ms);

/* Its send has returned, and nobody has noted its receipt. */
bool deliveries_is_in_transit(struct deliveries *all, uint32_t buffer, int queue);

#endif
