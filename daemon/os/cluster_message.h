/*
 * What the daemon and a pool's cluster helper say to each other, over a stream socket that is the
 * helper's standard input. Each message is a head, the structure of its type, and what that says
 * follows. Neither side ever waits for the other. The helper keeps nothing: it exits when the
 * socket closes, and its successor is told all that it needs.
 *
 * A claim is the right to lend one slot. It is in the daemon's file before the slot is lent, and
 * the slot is parked, and out of the file, before the helper hears that the claim is given up.
 */
#ifndef SB_OS_CLUSTER_MESSAGE_H
#define SB_OS_CLUSTER_MESSAGE_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"
#include "common/limits.h"

#define CLUSTER_PROTOCOL 1u
#define CLUSTER_MAX_HOSTS 1024u
#define CLUSTER_HOST_NAME_SIZE 128u

enum cluster_message_type {
    /* From the daemon. */
    CLUSTER_START,
    CLUSTER_DEMAND,
    CLUSTER_GAVE_UP,
    CLUSTER_REQUEST,
    /* From the helper. */
    CLUSTER_DEFINITION,
    CLUSTER_GOT,
    CLUSTER_LOST,
    CLUSTER_YIELD,
    CLUSTER_DEADLINE,
    CLUSTER_STATE,
    CLUSTER_HOSTS,
    CLUSTER_ANSWER,
};

struct cluster_head {
    uint32_t type;
    uint32_t length; /* of all that follows */
};

struct cluster_claim {
    int64_t revision; /* at which etcd gave it to this host */
    /* A slot's index. In a pool of listed values, which of that value's shares, from 0. */
    uint32_t number;
    char value[SB_VALUE_SIZE]; /* "" unless the pool lists its values */
};

/* The helper's own, by which a successor knows that etcd has lost writes. The daemon stores it. */
struct cluster_memory {
    int64_t words[8];
};

struct cluster_drain {
    int64_t at; /* in seconds since 1970 */
    char value[SB_VALUE_SIZE];
    char reason[244];
    uint32_t uid;
};

/* What all hosts agree on. The drains follow, and then the shared settings, packed. */
struct cluster_definition {
    int64_t revision; /* of its last change; 0 for one that etcd has never had */
    uint32_t kind;
    uint32_t is_paused;
    uint32_t is_destroyed; /* the daemon destroys its pool, and leaves when nothing is held */
    uint32_t drain_count;
    uint32_t settings_length;
};

/* Followed by the claims, the pool's settings that begin with `cluster`, and a definition. */
struct cluster_start {
    uint32_t protocol;
    uint32_t claim_count;
    uint32_t settings_length;
    uint64_t host_id;
    uint64_t instance; /* new whenever the host cannot have holders from before, as at a boot */
    struct cluster_memory memory;
    char pool[SB_NAME_SIZE];
    char host_name[CLUSTER_HOST_NAME_SIZE];
    char user[SB_NAME_SIZE]; /* that the helper becomes */
};

/* The whole of it, each time. The oldest waiter's picks follow, as claims with only a value. */
struct cluster_demand {
    uint32_t members;
    uint32_t held;
    uint32_t waiting; /* slots that waiters need, and could be lent if the host had them */
    uint32_t need;    /* of the oldest of those waiters; 0 if there is none */
    uint32_t pick_count;
    uint32_t is_stuck; /* the host's claims could not serve that waiter even if all were idle */
    uint64_t waiter;   /* changes when another waiter is the oldest */
};

/* Of CLUSTER_GAVE_UP, CLUSTER_GOT and CLUSTER_LOST. The claims follow. */
struct cluster_claims {
    uint32_t count;
    uint32_t order;               /* CLUSTER_GAVE_UP: the serial of the yield that it answers */
    struct cluster_memory memory; /* from the helper; it may come with no claims */
};

/*
 * A standing order to give claims up, which replaces the last. Each number is a total that what is
 * given up under this order counts towards. Values may follow, and then only those will do.
 */
struct cluster_yield {
    uint32_t serial;
    uint32_t unused_slots; /* this many that have not been lent for a while */
    uint32_t idle_slots;   /* this many that are idle now */
    uint32_t busy_slots;   /* this many, as they are returned, ahead of the host's own waiters */
    uint32_t value_count;
};

/* With host_timeout. By CLOCK_BOOTTIME: when etcd may first give this host's claims to others. */
struct cluster_deadline {
    int64_t expires_ns;
    int64_t timeout_ns; /* that the others were told this host obeys; 0 for none */
};

struct cluster_state {
    enum {
        CLUSTER_JOINING,
        CLUSTER_JOINED,
        CLUSTER_UNREACHABLE, /* it keeps trying */
        CLUSTER_REFUSED,     /* so too, but somebody has to mend something */
    } state;
    struct sb_error why; /* a sentence for people, whenever slots cannot move */
};

/* CLUSTER_HOSTS is a list of these, this host's too. */
struct cluster_host {
    uint64_t id;
    int64_t silent_since; /* in seconds since 1970; 0 while it is alive */
    uint32_t claims;
    uint32_t demand; /* how many more it wants */
    char name[CLUSTER_HOST_NAME_SIZE];
};

/* Each gets one answer within a few seconds, after the CLUSTER_DEFINITION that it causes. */
struct cluster_request {
    uint32_t id;
    enum {
        CLUSTER_CHANGE,  /* a definition follows. -EAGAIN if etcd's has another revision by now */
        CLUSTER_DESTROY, /* without force, -EBUSY if another host uses the pool or is silent */
        CLUSTER_FORGET,  /* the host with this name, or id in hexadecimal */
        CLUSTER_LEAVE,   /* this host, which has given up every claim */
    } what;
    uint32_t by_force;
    char host[CLUSTER_HOST_NAME_SIZE];
};

struct cluster_answer {
    uint32_t id;
    int32_t status;
    struct sb_error message;
};

#endif
