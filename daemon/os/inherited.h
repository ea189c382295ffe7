/* What a daemon gets from the client that happened to start it, and serves everybody else with. */
#ifndef SB_OS_INHERITED_H
#define SB_OS_INHERITED_H

#include <sys/types.h>

#include "common/error.h"

/* Resets its scheduling and its limits, as far as its privileges go. */
void inherited_shed_limits(void);
/* Wipes every variable that the daemon itself has no use for. */
void inherited_shed_environment(void);

/* Lists what is left, or nothing. Namespaces count if the client that asks is in others. */
void inherited_describe(pid_t client, struct sb_error *description);

#endif
