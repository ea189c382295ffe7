/* Creating a pool that exists never changes it, so the daemon says where it is not as asked. */
#ifndef SB_COMPARE_H
#define SB_COMPARE_H

#include "daemon/pool.h"

/* -EEXIST if the pool will not do. If it will, the message may still have a warning. */
int compare_with_existing(const struct pool *pool, const struct sb_settings *asked,
                          struct sb_error *message);

#endif
