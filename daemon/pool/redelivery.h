/* The daemon's part in queues: what becomes of a dead receiver's message, and mending the rings. */
#ifndef SB_POOL_REDELIVERY_H
#define SB_POOL_REDELIVERY_H

#include "daemon/pool/pool.h"

struct queue_name {
    char text[SB_QUEUE_NAME_SIZE];
};

/* Reads the settings, which members cannot overwrite. "" if there is no such queue. */
struct queue_name queue_name_of(const struct pool *pool, uint32_t queue);

/* False if the message is dropped instead, and the slot is the caller's to free. */
bool redeliver_message(struct pool *pool, uint32_t index, uint64_t granted);
void queues_mend(struct pool *pool);

#endif
