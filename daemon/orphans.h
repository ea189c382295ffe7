/*
 * The members of a pool whose segment the daemon has lost go on among themselves, but nobody can
 * reclaim for them. So it tells them who is left, and one that would wait on the dead gives up.
 */
#ifndef SB_ORPHANS_H
#define SB_ORPHANS_H

#include "daemon/pool.h"

/* Writes the list that shm/place.h describes, or removes it if there is nobody to read it. */
void orphans_tell(const struct pool *pool);

#endif
