/*
 * Calls to etcd's v3 JSON gateway, through libcurl, in one thread. Nothing here blocks but
 * etcd_wait(), which also runs every callback.
 *
 * Calls go to one endpoint until it fails, and then to the next. A call is tried on the others only
 * if it cannot have taken effect. Even so libcurl repeats a request whose connection was closed
 * under it, so every write must be safe to carry out twice.
 */
#ifndef SB_CLUSTER_ETCD_H
#define SB_CLUSTER_ETCD_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/clock.h"
#include "daemon/cluster/etcd_failure.h"

/* The strings must outlast the client. Those that are not needed are NULL. The user's name
 * and the password are UTF-8. */
struct etcd_options {
    const char *const *endpoints; /* each HOST:PORT */
    size_t endpoint_count;
    bool uses_tls;
    const char *ca_file;
    const char *cert_file;
    const char *key_file;
    const char *user;
    const char *password;
    void (*before_login)(void *context); /* it may rewrite the password */
    void *context;
    int timeout_ms; /* for one call to one endpoint; 0 for the default */
};

struct etcd_answer {
    enum etcd_outcome outcome;
    struct sb_error error; /* a sentence for people, unless it is done */
    const json_t *body;    /* lasts until the callback returns */
    int64_t sent_ns;       /* by CLOCK_BOOTTIME, no later than its first try */
    int64_t revision;      /* of the store; after a write, that write's */
};

static inline int64_t etcd_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * SB_SECOND + now.tv_nsec;
}

typedef void etcd_callback(void *context, const struct etcd_answer *answer);

struct etcd;
struct etcd_call;

/* Dials nothing yet. Closing forgets the calls that are under way. */
int etcd_open(const struct etcd_options *options, struct etcd **etcd, struct sb_error *error);
void etcd_close(struct etcd *etcd);

/* Takes the body. The callback runs once, and never before this returns. It may be NULL. */
struct etcd_call *etcd_call(struct etcd *etcd, const char *path, json_t *body,
                            etcd_callback *callback, void *context);
/*
 * A call whose callback gets each of a stream's results, and last a failure. It also fails when any
 * other call finds its endpoint silent, since a quiet stream cannot tell.
 */
struct etcd_call *etcd_stream(struct etcd *etcd, const char *path, json_t *body,
                              etcd_callback *callback, void *context);
/* Shortens the timeout of a call that has just been made. */
void etcd_hurry(struct etcd_call *call, int timeout_ms);
/* Its callback will not run again. It may be called from that callback. */
void etcd_cancel(struct etcd_call *call);

/* Returns after any progress. True if `fd`, which may be -1, is readable or closed. */
bool etcd_wait(struct etcd *etcd, int fd, int timeout_ms);

#endif
