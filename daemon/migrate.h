/* Bringing what an earlier release stored up to today's formats. */
#ifndef SB_MIGRATE_H
#define SB_MIGRATE_H

#include "shm/error.h"

/* Does nothing unless the pool's record has an older format. May be cut short, and done again. */
int migrate_pool(const char *name, struct sb_error *error);

#endif
