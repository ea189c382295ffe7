/*
 * The members of a pool whose segment the daemon has lost go on among themselves, but nobody can
 * reclaim for them. So it tells them who is left, and one that would wait on the dead gives up.
 */
#ifndef SB_POOL_ORPHANS_H
#define SB_POOL_ORPHANS_H

#include "daemon/pool/pool.h"

/* Writes the list that common/run_dir.h describes, or removes it if there is nobody to read it. */
void orphans_tell(const struct pool *pool);

#endif
