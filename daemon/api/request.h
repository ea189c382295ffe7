/* One control request while it is served, and the steps that its handlers share. */
#ifndef SB_API_REQUEST_H
#define SB_API_REQUEST_H

#include "daemon/api/access.h"
#include "daemon/pool/make.h"

/* A handler gives a status to answer with, or this if it has answered, or will later. */
#define ANSWERED 1

struct request {
    struct peer peer;
    struct sb_control_request head;
    int (*handler)(struct request *request);
    const char *packed; /* valid only until the handler first returns */
    size_t packed_length;
    struct pool_spec spec;
    bool has_settings; /* read from the packet */
    bool has_ids;      /* of the user and the group that those name */
    struct sb_control_reply reply;
};

#define REFUSE(request, code, ...) sb_fail(&(request)->reply.message, code, __VA_ARGS__)

/* Answers with success and these descriptors, frees the request, and gives ANSWERED. */
int request_answer_with(struct request *request, const int fds[SB_MAX_FDS]);
/* Answers with what a handler gave, and frees the request, unless that was ANSWERED. */
void request_finish(struct request *request, int rc);

#define MAY_MANAGE 0u /* dispatch.c has checked that already */

/* The pool that it names, if the peer may have it in the way that it wants. Else sets *rc. */
struct pool *request_find_pool(struct request *request, unsigned wanted, int *rc);
/* Makes a shut pool anew if it can, and else says why not. */
int request_require_open(struct request *request, struct pool *pool);

#endif
