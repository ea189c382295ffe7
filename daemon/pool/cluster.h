/*
 * A pool's part in a cluster: its state, its helper, and the requests that go through that to etcd.
 *
 *   claims.h            what this host may lend
 *   cluster_run.h       the steps that follow any change: demand.h, yield.h, giving claims up
 *   cluster_messages.h  starting the helper, and acting on what it says
 *   cluster_change.h    `set`, `pause` and the like
 *
 * The helper runs only while the daemon knows all who may hold a slot. Otherwise it could free the
 * claims of an earlier instance of this host, whose holders are still at work.
 */
#ifndef SB_POOL_CLUSTER_H
#define SB_POOL_CLUSTER_H

#include "daemon/pool/definition.h"
#include "daemon/pool/yield.h"

/* A request that the helper has yet to answer. */
struct cluster_call {
    uint32_t id;
    struct completion completion;
    struct cluster *cluster;
    struct timer timeout;
    LIST_ENTRY(cluster_call) link;
};

/* Whoever waits for a join. At the first, `check` may refuse the settings that the pool then has.
 */
struct cluster_joiner {
    int (*check)(void *context, const struct pool *pool, struct sb_error *error);
    struct completion completion;
};

/* This host's id is its record's, and its name is in daemon/store/host.h. */
struct cluster {
    struct pool *pool;
    struct cluster_state state; /* its `why` may hold any bytes, as may the hosts' names */
    struct cluster_host *hosts; /* as they last were while etcd answered; this host too */
    uint32_t host_count;
    struct claims claims;

    struct cluster_link *link; /* NULL while there is no helper */
    int64_t started_ns;
    int64_t restart_ns; /* none is started before this */
    uint32_t gave_up;   /* how many CLUSTER_GAVE_UP this helper has been sent */
    LIST_HEAD(, cluster_call) calls;
    uint32_t last_call;

    struct demand demand;
    struct yield yield;
    bool needs_update;  /* of the capacity */
    int64_t counted_ns; /* since when claims.notices has been counted */

    struct cluster_joiner joiner;
    struct timer join_timeout;
    struct completion when_joined; /* it has no time limit */
    struct definition unapplied;   /* the latest, if the pool could not take it; else zeroes */
    struct sb_error unapplied_why;
    bool is_destroyed; /* on all hosts */
    enum {
        CLUSTER_STAYS,
        CLUSTER_MAY_LEAVE,
        CLUSTER_IS_LEAVING,
        CLUSTER_HAS_LEFT
    } leaving;
};

/* Whether its creator is still waiting for it to join. */
static inline bool cluster_is_joining(const struct pool *pool)
{
    return pool->cluster && pool->cluster->joiner.check;
}

/* Sets pool->cluster, with the claims of an earlier daemon. The pool's settings must name one. */
int cluster_open(struct pool *pool, void (*on_change)(struct timer *), struct sb_error *error);

/* What `status` and a borrower are told: as cluster->state, unless this host has its own trouble.
 */
struct cluster_state cluster_state_of(const struct cluster *cluster);
/* Logs a change. */
void cluster_set_state(struct cluster *cluster, const struct cluster_state *state);
void cluster_set_trouble(struct cluster *cluster, const char *why);

/* Has cluster_run() called, once what is ready has been served. */
static inline void cluster_run_soon(struct cluster *cluster)
{
    timer_start(&cluster->claims.timer, 0);
}

int cluster_start_helper(struct cluster *cluster, struct cluster_listener listener,
                         struct sb_error *error);
/* Fails its requests, with this reason. The next is started no sooner than `delay_ns` from now. */
void cluster_stop_helper(struct cluster *cluster, const char *why, int64_t delay_ns);

/* As the daemon stops. Nothing may be read from the helper afterwards. */
void cluster_send_kept_claims(struct cluster *cluster);

/* `definition` is NULL unless the request takes one. The completion may be told at once. */
void cluster_ask(struct cluster *cluster, struct cluster_request request,
                 const struct definition *definition, struct completion completion);
void cluster_answer(struct cluster *cluster, const struct cluster_answer *answer);

/* The pool's, as this host has it. It owns nothing. */
struct definition cluster_definition_of(const struct pool *pool);

/* For a destroyed pool in which nothing is held or made. If it is false, the host now leaves. */
bool cluster_has_left(struct cluster *cluster);

#endif
