/*
 * Destroying a pool. Its record stays to the end, so that a later daemon can finish the job, and so
 * that no new pool of the name lends a token which somebody still holds.
 */
#ifndef SB_POOL_DESTROY_H
#define SB_POOL_DESTROY_H

#include "daemon/pool/pool.h"

void pool_destroy(struct pool *pool, bool by_force, struct completion completion);
/* For a pool whose record says that an earlier daemon had begun. */
void pool_resume_destroying(struct pool *pool);
/* In POOL_DESTROYING: reports to the completion once the last slot has been destroyed. */
void pool_continue_destroying(struct pool *pool);
/* Erases a destroyed pool if nothing keeps it any more. True if it has gone. */
bool pool_finish_destroying(struct pool *pool);

#endif
