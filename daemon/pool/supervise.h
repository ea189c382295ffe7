/* Connects a new pool's timers to the modules that act on them, and brings a shut pool back. */
#ifndef SB_POOL_SUPERVISE_H
#define SB_POOL_SUPERVISE_H

#include "daemon/pool/make.h"

/* As pool_add(), for a pool that is to react to events. */
struct pool *pool_add_supervised(const char *name);

/* Takes over the spec. */
void pool_create(const char *name, struct pool_spec *spec, struct completion completion);

/* Shuts the pool if its segment is damaged, and makes it anew once it can. True if it is open. */
bool pool_advance(struct pool *pool);

#endif
