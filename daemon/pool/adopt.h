/* Taking over the pools that an earlier daemon left. */
#ifndef SB_POOL_ADOPT_H
#define SB_POOL_ADOPT_H

#include "common/error.h"

/* Fails if a pool's members cannot all be watched, since their slots could then be lent twice. */
int pools_adopt(struct sb_error *error);

#endif
