/* Giving up all that the connector has inherited from the daemon, before it reads any file. */
#ifndef SB_CONNECTOR_PRIVILEGES_H
#define SB_CONNECTOR_PRIVILEGES_H

#include "common/error.h"

#define NO_HOME "/nonexistent"
#define NO_TLS_FILES NO_HOME "/.postgresql/" /* where libpq's defaults are without a home */

/* As privileges_drop(), and then it chooses where libpq looks for files. */
int connector_drop_privileges(const char *user, struct sb_error *error);

#endif
