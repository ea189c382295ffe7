/* The request to cancel a job: who may make it, and what it answers. */
#ifndef SB_API_CANCEL_REQUEST_H
#define SB_API_CANCEL_REQUEST_H

#include "daemon/api/request.h"

int serve_cancel(struct request *request);

#endif
