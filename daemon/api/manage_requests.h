/* The requests that create, change, pause and destroy pools. */
#ifndef SB_API_MANAGE_REQUESTS_H
#define SB_API_MANAGE_REQUESTS_H

#include "daemon/api/request.h"

/* Also serves a join that has settings. */
int serve_create(struct request *request);
int serve_set(struct request *request);
int serve_pause_or_resume(struct request *request);
int serve_refresh(struct request *request);
int serve_want(struct request *request);
int serve_destroy(struct request *request);

#endif
