/* The control socket: accepts connections, and reads one request from each. */
#ifndef SB_API_SERVER_H
#define SB_API_SERVER_H

#include "common/error.h"

int server_open(struct sb_error *error);
void server_close(void);

#endif
