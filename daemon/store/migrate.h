/* Bringing what an earlier release stored up to today's formats. */
#ifndef SB_STORE_MIGRATE_H
#define SB_STORE_MIGRATE_H

#include "common/error.h"

/* Does nothing unless the pool's record has an older format. May be cut short, and done again. */
int migrate_pool(const char *name, struct sb_error *error);

#endif
