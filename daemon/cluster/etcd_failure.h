/* What a failure of libcurl's, or an error of etcd's, means for the call. */
#ifndef SB_CLUSTER_ETCD_FAILURE_H
#define SB_CLUSTER_ETCD_FAILURE_H

#include <curl/curl.h>
#include <jansson.h>
#include <stdbool.h>

#include "common/error.h"

enum etcd_outcome {
    ETCD_DONE,
    ETCD_NO_ANSWER, /* it may have taken effect, or may yet */
    ETCD_REFUSED,   /* somebody must mend a setting or etcd. A write that fills etcd may commit */
    ETCD_NO_LEASE,  /* the lease that it names has expired */
};

struct etcd_failure {
    enum etcd_outcome outcome;
    bool blames_endpoint; /* so another should be used */
    bool took_no_effect;
    bool needs_login; /* the token is missing or has expired */
    bool needs_no_login;
    struct sb_error cause;
};

struct etcd_failure etcd_transport_failure(CURLcode code, const char *detail, bool was_sent);
/* `body` is NULL if `text` is not JSON. */
struct etcd_failure etcd_server_failure(long status, const json_t *body, const char *text);

#endif
