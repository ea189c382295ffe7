/* A create that brings another password than the pool's must not get the pool's connections. */
#ifndef SB_API_LOGIN_CHECK_H
#define SB_API_LOGIN_CHECK_H

#include "daemon/api/request.h"

/*
 * For an open pool. 0 if the request's login needs no trial. ANSWERED if one has begun: when the
 * server accepts it, the pool keeps the password, and `on_accepted` gives the answer.
 */
int login_check(struct request *request, struct pool *pool,
                int (*on_accepted)(struct request *request));

#endif
