/*
 * Puts back the files that a cleaner has removed, every two seconds and after each removal. It also
 * checks the pools that have no members, which sweeps leave out.
 */
#ifndef SB_POOL_HOUSEKEEPING_H
#define SB_POOL_HOUSEKEEPING_H

void housekeeping_start(void);
void housekeeping_soon(void);
/* Puts files back a last time, so that the next daemon finds all that this one had. */
void housekeeping_stop(void);

#endif
