/* What becomes of a slot, or a reference to one, whose holder will never end its lease. */
#ifndef SB_POOL_REDELIVERY_H
#define SB_POOL_REDELIVERY_H

#include "daemon/pool/pool.h"

struct queue_name {
    char text[SB_QUEUE_NAME_SIZE];
};

/* Reads the settings, which members cannot overwrite. "" if there is no such queue. */
struct queue_name queue_name_of(const struct pool *pool, uint32_t queue);

/* Redelivers a message, and frees anything else. False if the word has changed. */
bool redeliver_or_free(struct pool *pool, uint32_t index, struct sb_word word);

/* For an open pool: ends the slot's lease if it is exported, so that no import can revive it. */
void ticket_revoke(struct pool *pool, uint32_t index);

/* Takes the steps that dead or stopped senders and receivers have left undone. */
void queues_mend(struct pool *pool);
/* That, and what takes time to tell. For each sweep, in a pool of any kind. */
void queues_sweep(struct pool *pool);
/* For an open pool that is being destroyed. */
void queues_log_contents(struct pool *pool);

#endif
