/* /metrics over HTTP. */
#ifndef SB_API_HTTP_H
#define SB_API_HTTP_H

#include <stdbool.h>

#include "common/error.h"

/*
 * Listens at [HOST:]PORT. A reader on this host gets the pools that its user may see, and any
 * other those that all may see. If `is_public`, everybody also gets the counts of the rest.
 */
int http_open(const char *address, bool is_public, struct sb_error *error);
void http_close(void);

#endif
