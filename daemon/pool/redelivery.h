/* The daemon's part in queues: what becomes of a dead receiver's message, and mending the rings. */
#ifndef SB_POOL_REDELIVERY_H
#define SB_POOL_REDELIVERY_H

#include "daemon/pool/pool.h"

struct queue_name {
    char text[SB_QUEUE_NAME_SIZE];
};

/* From the settings, not the segment. "" if there is no such queue. */
struct queue_name mail_queue_name(const struct pool *pool, uint32_t queue);
void mail_name_queues(struct pool *pool);

/* False if the message is dropped instead, and the slot is the caller's to free. */
bool mail_redeliver(struct pool *pool, uint32_t index, uint64_t granted);
void mail_mend(struct pool *pool);

#endif
