/*
 * What the daemon and a pool's cluster helper say to each other, over a stream socket that is the
 * helper's standard input. Each message is a head, the structure of its type, and what that says
 * follows. Neither side ever waits for the other. The helper keeps nothing: it exits when the
 * socket closes, and its successor is told all that it needs.
 *
 * A claim is the right to lend one slot. It is in the daemon's file before the slot is lent, and
 * the slot is parked, and out of the file, before the helper hears that the claim is given up.
 * The daemon closes one helper's socket before it starts the next. A helper whose socket has
 * closed takes up to a second to write what was given up, so it should not be killed.
 */
#ifndef SB_OS_CLUSTER_MESSAGE_H
#define SB_OS_CLUSTER_MESSAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "common/error.h"
#include "common/settings.h"

#define CLUSTER_PROTOCOL 1u
#define CLUSTER_MAX_HOSTS 1024u
#define CLUSTER_HOST_NAME_SIZE 128u
#define CLUSTER_MAX_MESSAGE (16u << 20)

enum cluster_message_type {
    /* From the daemon. */
    CLUSTER_START,
    CLUSTER_DEMAND,
    CLUSTER_GAVE_UP,
    CLUSTER_KEEPS, /* a stopping daemon's last: a list of its claims, since it reads no more */
    CLUSTER_REQUEST,
    CLUSTER_PONG, /* one for each ping, once all that came before that has taken effect */
    /* From the helper. */
    CLUSTER_DEFINITION,
    CLUSTER_GOT,
    CLUSTER_LOST,
    CLUSTER_YIELD,
    CLUSTER_DEADLINE,
    CLUSTER_STATE,
    CLUSTER_HOSTS,
    CLUSTER_ANSWER,
    CLUSTER_PING, /* it has no body, nor has the pong */
};

struct cluster_head {
    uint32_t type;
    uint32_t length; /* of all that follows */
};

/* What a slot's next holder is to be told, on whichever host. */
enum cluster_last_lease {
    CLUSTER_WAS_RETURNED,
    CLUSTER_WAS_DISCARDED,
    CLUSTER_HOLDER_DIED, /* or its host did */
};

struct cluster_claim {
    int64_t revision; /* at which etcd gave it to this host; the daemon gives it back as it was */
    /* A slot's index. In a pool of listed values, which of that value's shares, from 0. */
    uint32_t number;
    char value[SB_VALUE_SIZE]; /* "" unless the pool lists its values */
    uint32_t last_lease;       /* as the claim is got or given up */
};

/* The helper's own, by which a successor knows that etcd has lost writes. The daemon stores it. */
struct cluster_memory {
    int64_t words[6];
};

struct cluster_drain {
    int64_t at; /* in seconds since 1970 */
    char value[SB_VALUE_SIZE];
    char reason[244];
    uint32_t uid;
};

/* Which pool in which etcd a host has joined. The daemon keeps it through a reboot. */
struct cluster_identity {
    uint64_t id;      /* random, and the same for as long as etcd has the pool's name */
    uint64_t address; /* a hash of the setting `cluster` at which that was last seen */
};

/* What all hosts agree on. The drains follow, and then the shared settings, packed. */
struct cluster_definition {
    int64_t revision; /* counts its changes; 0 for one that etcd has never had */
    struct cluster_identity identity;
    uint32_t kind;
    uint32_t is_paused;
    uint32_t is_destroyed; /* the daemon destroys its pool, and leaves when nothing is held */
    uint32_t drain_count;
    uint32_t settings_length;
};

/*
 * Followed by the claims, the hosts that the daemon last heard of, the pool's settings that begin
 * with `cluster`, and a definition.
 */
struct cluster_start {
    uint32_t protocol;
    uint32_t claim_count;
    uint32_t host_count;
    uint32_t settings_length;
    uint64_t host_id;
    uint64_t instance; /* new whenever the host cannot have holders from before, as at a boot */
    struct cluster_memory memory;
    char pool[SB_NAME_SIZE];
    char host_name[CLUSTER_HOST_NAME_SIZE];
    char user[SB_NAME_SIZE]; /* that the helper becomes */
};

/*
 * The whole of it, each time. It counts only waiters that respond, and that could be lent a slot if
 * the host had one. The oldest one's picks follow, and then those of all, as claims with only a
 * value. A host keeps what it got until it says that its oldest waiter has gone.
 */
struct cluster_demand {
    uint32_t members;
    uint32_t held;
    uint32_t waiting; /* slots that waiters without picks need */
    uint32_t picking; /* slots that waiters with picks need */
    uint32_t spare;   /* idle slots that it would like besides, if no host has them */
    uint32_t need;    /* of the oldest waiter; 0 if there is none */
    uint32_t pick_count;
    uint32_t all_pick_count;
    uint32_t can_obey_timeout; /* no lease from before host_timeout was set is still out */
    uint32_t failed;           /* slots that would suit the oldest waiter, but whose check fails */
    uint32_t is_nested;        /* the oldest waiter is a job inside another job of the pool */
    uint32_t unused;
    uint64_t waiter; /* changes when another waiter is the oldest, or this one has had its turn */
};

/* Of CLUSTER_GAVE_UP, CLUSTER_GOT and CLUSTER_LOST. The claims follow. */
struct cluster_claims {
    uint32_t count;
    uint32_t was_ordered;         /* CLUSTER_GAVE_UP: by a yield, and not of its own accord */
    struct cluster_memory memory; /* from the helper; it may come with no claims */
};

/*
 * An order to give claims up, whose parts follow. It stands until the next, or until the daemon
 * sends any CLUSTER_GAVE_UP, which the helper answers with a new order if it wants more. Slots that
 * are on their way out count towards it. No slot that is drained does.
 */
struct cluster_yield {
    uint32_t
        gave_up; /* how many of those the helper has read; ignore the order if more were sent */
    uint32_t part_count;
    int64_t unused_ns;
};

#define CLUSTER_MAX_YIELD_PARTS 8u

/* Values may follow, as claims with only a value, and then only those will do. */
struct cluster_yield_part {
    enum cluster_when {
        CLUSTER_UNUSED, /* as CLUSTER_IDLE, and not lent for `unused_ns` */
        CLUSTER_IDLE,   /* now or later, and none of the host's waiters could use it */
        CLUSTER_BUSY, /* idle ones first, then as they are returned, ahead of the host's waiters */
    } when;
    uint32_t count;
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
    int64_t timeout_ns;   /* that it obeys */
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
        CLUSTER_FIND_CLAIMS, /* a definition follows. -EBUSY if another host has what it drains */
    } what;
    uint32_t by_force;
    char host[CLUSTER_HOST_NAME_SIZE];
};

struct cluster_answer {
    uint32_t id;
    int32_t status;
    struct sb_error message;
};

struct cluster_buffer {
    char *bytes;
    uint32_t size;
    uint32_t start;
    uint32_t end;
};

/* One end of the socket. Start from zeroes, with `fd` set. */
struct cluster_channel {
    int fd;
    struct cluster_buffer received;
    struct cluster_buffer unsent;
};

/* It lasts until the next cluster_receive(). */
struct cluster_message {
    uint32_t type;
    const char *rest;
    size_t left;
};

/*
 * Sends the parts as one message, and keeps what the socket has no room for. After a failure, such
 * as -ENOBUFS when the other side has long stopped reading, the channel must be closed.
 */
int cluster_send(struct cluster_channel *channel, enum cluster_message_type type,
                 const struct iovec *parts, size_t count);
/* To be called when the socket is writable, for as long as something is unsent. */
int cluster_flush(struct cluster_channel *channel);
static inline bool cluster_has_unsent(const struct cluster_channel *channel)
{
    return channel->unsent.start < channel->unsent.end;
}

/* 1 with a message, 0 if no whole one has come, -EPIPE at the end, or another failure. */
int cluster_receive(struct cluster_channel *channel, struct cluster_message *message);
/* Copies the next bytes of a message. False if it has too few. */
bool cluster_take(struct cluster_message *message, void *out, size_t size);
/* The next bytes where they are, which is not aligned. NULL if it has too few. */
const char *cluster_take_bytes(struct cluster_message *message, size_t size);

/* Closes the socket, and leaves zeroes with an `fd` of -1. */
void cluster_channel_close(struct cluster_channel *channel);

#endif
