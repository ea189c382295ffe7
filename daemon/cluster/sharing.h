/*
 * One host's part in the plan: what it takes, where the slots go that its daemon has given up, and
 * what the daemon should give up next. It reads no clock and calls nobody.
 *
 * The plan names one giver for each slot, but that giver's may all be busy. So while a demand makes
 * no progress the other hosts that could meet it step in as *backups*, each a little after the
 * last.
 */
#ifndef SB_CLUSTER_SHARING_H
#define SB_CLUSTER_SHARING_H

#include "daemon/cluster/asking.h"

/* Start from zeroes. */
struct sharing {
    struct asking asking;
    uint64_t awaited; /* stands for the demand that it would first be a backup for */
    int64_t awaited_since_ns;
    int64_t served_ticket;
    int64_t turn_end_ns;
    bool is_turn_contended;
};

struct order_part {
    enum cluster_when when;
    uint32_t count;
    struct picks picks;
};

struct order {
    struct order_part parts[CLUSTER_MAX_YIELD_PARTS];
    uint32_t part_count;
    int64_t unused_ns;
};

/* A free slot that this host takes, or one that its daemon has given up. */
struct transfer {
    uint32_t slot;
    uint32_t to; /* NO_HOST frees it */
};

struct decision {
    struct transfer *transfers;
    uint32_t transfer_count;
    bool is_backup; /* so another host may be making the same transfer */
    struct demand demand;
    bool must_publish; /* even if there is no transfer for it to go with */
    struct order order;
};

struct decision sharing_decide(struct sharing *sharing, struct situation *situation);
void decision_free(struct decision *decision);

bool orders_are_same(const struct order *first, const struct order *second);
void order_free(struct order *order);

#endif
