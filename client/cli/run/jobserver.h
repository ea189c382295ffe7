/*
 * `run --jobserver`: a thread of the keeper lends the build one token for each slot that it holds
 * beyond the first. It borrows before it writes a token, and reads one before it returns a slot. So
 * the tokens that are out never outnumber the slots, wherever the keeper is killed, and the pool
 * depends on nothing that the build does: every slot goes back when the job ends.
 *
 * A tool that waits for a token cannot be seen. So the build is offered tokens whenever its FIFO is
 * empty, and those that stay unread are taken back, but for one that shows when it wants more. That
 * one goes too if others wait, and is then offered again less and less often.
 *
 * A build that holds at least two more slots than some waiter gives the pool its returned tokens,
 * until the two are level. It does not for a request so large that some job must end first.
 *
 * If the keeper is killed, its slots stay held as job.h says, and the wrapper passes the build's
 * tokens round. If both are killed, make and cargo finish one job at a time.
 */
#ifndef SB_RUN_JOBSERVER_H
#define SB_RUN_JOBSERVER_H

#include "client/cli/run/job.h"

/*
 * For the wrapper, with or without --jobserver. Inside a build of the same pool it execs the
 * command, on the slot of the recipe that runs it: recipes that each waited for a second slot could
 * hold them all.
 */
void jobserver_prepare(struct job *job);

/* The rest do nothing without --jobserver. These are for the keeper, in this order. */
void jobserver_check_pool(const struct job *job);
bool jobserver_open(struct job *job);
void jobserver_export(const struct job *job); /* in the command's process */
void jobserver_start(void);
void jobserver_note_command_ended(void);
void jobserver_close(void);

/* For the wrapper, once the keeper has gone. */
void jobserver_take_over(struct job *job);
void jobserver_remove(const struct job *job);

#endif
