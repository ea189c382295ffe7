/* The harness's steps and checks for a pool with queues, and for a lease that is handed over. */
#ifndef TEST_HARNESS_MESSAGES_H
#define TEST_HARNESS_MESSAGES_H

#include "tests/support/harness.h"
#include "tests/support/messages.h"

/* Those that send, put back or export take the worker's newest lease. */
child_step tracked_send;        /* to this mask of queues */
child_step tracked_send_new;    /* the same, with a buffer that it borrows without waiting */
child_step tracked_receive;     /* from this queue */
child_step tracked_receive_all; /* receives and returns all that it can, and at least this many */
child_step tracked_put_back;    /* with these flags */
child_step tracked_finish;      /* this queue */
child_step tracked_purge;       /* this queue */
child_step tracked_export;      /* a trial has one ticket */
child_step tracked_import;      /* unless another has been quicker */

struct worker *harness_receiver(long queue); /* with a message if there is one, else in line */

/* The rest is for harness.c. */
void harness_open_messages(bool is_first_in_sandbox);
uint64_t harness_missing_messages(void);
/* An idle worker imports the ticket, if there is one, and the daemon takes back what nobody can. */
void harness_settle_ticket(void);
/* These two give NULL if all is well. The first is for a running waiter in this line. */
const char *harness_fault_in_message_line(uint32_t line);
const char *harness_fault_in_references(void);
/* Empties the queues; or if they are empty, sends to one receiver. False if none waits. */
bool harness_move_messages(void);

#endif
