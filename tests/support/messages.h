/* Numbered messages, in a pool whose queues are "first" and "second". */
#ifndef TEST_MESSAGES_H
#define TEST_MESSAGES_H

#include "tests/support/expect.h"

#define QUEUES "queues=first,second"
#define FOUR_QUEUES "queues=first,second,third,fourth"
#define DEAD(queue) ((queue) + (int)SB_DEAD_LETTERS)

enum {
    FIRST,
    SECOND,
    THIRD,
    FOURTH,
};

/* Borrows a buffer, and sends the number in it. */
int send_number(struct slotbag *pool, int queue, int number);
int number_in(const struct slotbag_lease *lease);
/* Receives a message and returns its buffer. Gives its number, or the error. */
int receive_number(struct slotbag *pool, int queue, int timeout_ms);

/* As map_segment(), for a small pool with FOUR_QUEUES: it can walk the references too. */
struct sb_bag map_four_queues(const char *name);

/* One of a queue's numbers in `slotbag status`: "depth", "sent", "redelivered" or "dropped". */
long long queue_number(const char *pool, int queue, const char *field);

child_step step_send_number; /* this number, to the first queue */
child_step step_receive; /* from this queue, without limit; gives the number, and keeps the lease */
child_step step_send;    /* its newest lease, to this queue */

/* A new child that is in the pool's line, in step_receive. */
struct child receiver(const char *pool, int queue);

#define CREATE_QUEUES(...) CREATE("p", "size=4K", QUEUES, __VA_ARGS__)

/* The first queue has these messages, in order, and no more. */
void expect_only_numbers(struct slotbag *pool, int first, int last);
struct step_result expect_message(struct child child, int number, uint32_t flags);
/* A new child that has received this message from the pool "p", and holds it. */
struct child receives(int queue, int number, uint32_t flags);

#endif
