/* Creating a pool that exists never changes it, so the daemon says where it is not as asked. */
#ifndef SB_API_COMPARE_H
#define SB_API_COMPARE_H

#include "daemon/pool/pool.h"

/*
 * -EEXIST if a difference affects safety. If none does, the message may still have a warning.
 * A setting that was not asked for is no difference.
 */
int compare_with_existing(const struct pool *pool, const struct sb_settings *asked,
                          struct sb_error *message);

#endif
