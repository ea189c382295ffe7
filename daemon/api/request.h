/* One control request while it is served, and the steps that its handlers share. */
#ifndef SB_API_REQUEST_H
#define SB_API_REQUEST_H

#include "daemon/api/access.h"
#include "daemon/pool/make.h"

/* A handler gives a status to answer with, or this if it has answered, or will later. */
#define ANSWERED 1

#define MAY_MANAGE 01u /* beside MAY_SEE and MAY_USE */

struct request {
    struct peer peer;
    struct sb_control_request head;
    const struct operation *operation;
    struct pool *pool;  /* if the operation finds it; valid only until the handler returns */
    const char *packed; /* valid only until the handler first returns */
    size_t packed_length;
    char *command; /* of a job: head.command_length bytes, which need not end with a NUL */
    struct pool_spec spec;
    bool has_settings; /* read from the packet */
    bool has_ids;      /* of the user and the group that those name */
    struct sb_control_reply reply;
};

struct operation {
    int (*serve)(struct request *request);
    unsigned pool_access; /* if not 0, the pool must exist, and the peer have this access to it */
    bool needs_name;
    bool managers_only;
    bool gives_descriptors;
    const char *verb; /* if the log is to say who did this to a pool */
};

#define REFUSE(request, code, ...) sb_fail(&(request)->reply.message, code, __VA_ARGS__)

bool request_is_logged(const struct request *request);
/* Answers with success and these descriptors, frees the request, and gives ANSWERED. */
int request_answer_with(struct request *request, const int fds[SB_MAX_FDS]);
/* Answers with what a handler gave, and frees the request, unless that was ANSWERED. */
void request_finish(struct request *request, int rc);
/* The same, as the report of a completion. */
void request_report(void *request, int rc, const struct sb_error *error);

/*
 * True if the peer must read its earlier answers before it gets more descriptors. A descriptor that
 * is sent and never read counts against the daemon's own limit, so each client may have only a few.
 */
bool answers_are_unread(const struct peer *peer);

/* The argument in this position, or "". It is valid as long as `packed` is. */
const char *request_argument(const struct request *request, unsigned position);

/* Finds the pool if the operation wants one, and calls its handler. */
int request_serve(struct request *request);

/* The pool that it names, if the peer may have it in the way that it wants. Else sets *rc. */
struct pool *request_find_pool(struct request *request, unsigned wanted, int *rc);
/* Makes a shut pool anew if it can, and else says why not. */
int request_require_open(struct request *request, struct pool *pool);

#endif
