/* Giving up all that a helper program has inherited from the daemon, before it reads any file. */
#ifndef SB_OS_PRIVILEGES_H
#define SB_OS_PRIVILEGES_H

#include "common/error.h"

/*
 * Only root can become `user`, which is a name, a number or empty. Anyone else stays who it is.
 * Gives 1 if the process is another user now, and 0 if not.
 */
int privileges_drop(const char *user, struct sb_error *error);

#endif
