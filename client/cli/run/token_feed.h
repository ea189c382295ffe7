/* The thread that trades the pool's slots for a build's tokens, by the rules in jobserver.h. */
#ifndef SB_RUN_TOKEN_FEED_H
#define SB_RUN_TOKEN_FEED_H

#include <pthread.h>

#include "client/cli/run/job.h"

enum feed_stage {
    FEED_BUILDING,
    FEED_LEFTOVERS, /* the command has ended: slots only go back */
    FEED_FINISHED,
};

/* Offers every free slot, before the command starts: ninja looks for tokens only as jobs end. */
void token_feed_init(struct job *job);
/* To be started with every signal blocked. Returns at FEED_FINISHED. */
void *token_feed_run(void *unused);
void token_feed_set_stage(pthread_t feeder, enum feed_stage stage);
/* Once the thread has ended: all but the slots that the job started with. */
void token_feed_return_all(void);

#endif
