/* What requests do differently for a temporary pool; see pool/temporary.h. */
#ifndef SB_API_TEMPORARY_REQUESTS_H
#define SB_API_TEMPORARY_REQUESTS_H

#include "daemon/api/request.h"

/* Comes before a create or a join, and may destroy the pool that it names. */
int temporary_check_request(struct request *request);
/* Keeps an open pool for whoever has asked to create it. Sets *hold if they get one. */
int temporary_keep_for_creator(struct request *request, struct pool *pool, int *hold);
int serve_hold(struct request *request);

#endif
