/*
 * The test plays the daemons of several hosts, each with a real slotbag-cluster. It fails as soon
 * as one is given a claim that another has, unless that other `may_overlap`.
 */
#ifndef TEST_PLAYED_DAEMON_H
#define TEST_PLAYED_DAEMON_H

#include "daemon/os/cluster_message.h"
#include "tests/support/etcd.h"

#define MAX_PLAYED_CLAIMS 400
#define KEYS "/slotbag/p/"
#define SAYS(host, words) strstr((host)->state.why.text, words)
#define IS_WELL(host) ((host)->state.state == CLUSTER_JOINED && !*(host)->state.why.text)

struct played_claim {
    struct cluster_claim claim;
    bool is_lent;
};

struct played {
    struct cluster_start start;
    const char *login; /* settings, each followed by a newline, as is the next */
    const char *settings;
    struct cluster_definition definition;
    pid_t helper;
    struct cluster_channel channel;
    bool is_stopped; /* it reads nothing */
    bool may_overlap;

    struct played_claim claims[MAX_PLAYED_CLAIMS];
    uint32_t claim_count;
    uint32_t lost_count;
    struct cluster_demand demand; /* each waiter needs one slot */
    const char *pick;             /* of all waiters, or NULL */
    const char *vain_pick; /* of one more waiter, the oldest, which is never served; or NULL */
    struct cluster_demand told_demand;
    uint32_t gave_up_count;
    struct cluster_yield_part order; /* only an order's first part */
    struct cluster_claim order_value;

    struct cluster_state state;
    struct cluster_deadline deadline;
    int64_t soonest_deadline_ns; /* since the test last set this */
    struct cluster_host hosts[8];
    uint32_t host_count;
    struct cluster_answer answer;
};

static inline struct etcd_servers *plain_etcd(void)
{
    return start_etcd((struct etcd_server_options){0});
}

/* Its helper is not started yet. */
struct played *new_played(const char *name, const struct etcd_servers *servers,
                          const char *settings);
/* Returns when it has joined. */
struct played *join_played(const char *name, const struct etcd_servers *servers,
                           const char *settings);
void start_helper(struct played *host);
void kill_helper(struct played *host);
/* It forgets its claims and has a new instance. The helper must be dead. */
void reboot_played(struct played *host);

/* Every daemon acts until the condition holds. */
#define PLAY_UNTIL(condition)                                                                      \
    for (int64_t end_ns = sb_now_ns() + DEADLINE_MS * SB_MS; !(condition);)                        \
    play_or_fail(end_ns, #condition, __FILE__, __LINE__)
void play_or_fail(int64_t end_ns, const char *what, const char *file, int line);

/* Returns when they are lent. */
void borrow_played(struct played *host, uint32_t count);
void return_played(struct played *host, uint32_t count);
/* Of its own accord: all that are idle. */
void give_up_played(struct played *host);

/* Gives the answer's status. `text` is a host's name, or the settings of a change. */
int ask_played(struct played *host, int what, bool by_force, const char *text);
/* NULL if `host` has not heard of it. */
const struct cluster_host *seen_by(const struct played *host, const struct played *other);

#endif
