/* Taking values out of service, and putting them back. */
#ifndef SB_API_DRAIN_REQUESTS_H
#define SB_API_DRAIN_REQUESTS_H

#include "daemon/api/request.h"

int serve_drain(struct request *request);
int serve_undrain(struct request *request);

#endif
