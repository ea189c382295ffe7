/* Made tokens whose `destroy` command has failed. */
#ifndef SB_KIND_TOKEN_H
#define SB_KIND_TOKEN_H

#include "daemon/pool/pool.h"

/* Hands them back to the lifecycle of a pool that is about to be cleared. */
void tokens_retry_destroying(struct pool *pool);

/* Gives how many there are, and as many of their values as fit. */
uint32_t tokens_list_undestroyed(const struct pool *pool, char *list, size_t size);

#endif
