/* The requests of a process that joins a pool, or has joined it. */
#ifndef SB_API_MEMBER_REQUESTS_H
#define SB_API_MEMBER_REQUESTS_H

#include "daemon/api/request.h"

int serve_join(struct request *request);
int serve_attach(struct request *request);
int serve_notify(struct request *request);
int serve_fetch(struct request *request);
int serve_reserved(struct request *request);

#endif
