/*
 * Hosts that run the helper's own sharing_decide(), in ticks of a millisecond, with simple daemons
 * and workers, and a store that each sees a little late.
 */
#ifndef TEST_SIMULATION_H
#define TEST_SIMULATION_H

#include "daemon/cluster/sharing.h"
#include "tests/support/random.h"

#define SIM_MAX_HOSTS 50
#define SIM_MAX_SLOTS 1000
#define SIM_MAX_WORKERS 64 /* on one host */
#define SIM_FOR_EVER 1000000000

/* It borrows, holds and rests, again and again, each time for half to all of these ticks. */
struct sim_job {
    uint32_t need;
    uint64_t picks; /* a bit for each of the first values; 0 for any */
    uint32_t hold;
    uint32_t rest;
};

struct sim_worker {
    struct sim_job job;
    enum {
        SIM_RESTING,
        SIM_WAITING,
        SIM_HOLDING
    } state;
    int64_t until;
    int64_t since;
    uint64_t serial;
    uint32_t served;
};

struct sim_store {
    int64_t revision;
    int64_t last_move;
    uint32_t owners[SIM_MAX_SLOTS];
    int64_t claim_revisions[SIM_MAX_SLOTS];
    struct demand demands[SIM_MAX_HOSTS];
    int64_t demand_revisions[SIM_MAX_HOSTS];
};

struct sim_host {
    bool is_silent;
    struct sim_worker workers[SIM_MAX_WORKERS];
    uint32_t worker_count;
    uint32_t slots[SIM_MAX_SLOTS]; /* that its daemon has */
    uint32_t slot_count;
    bool is_given_up[SIM_MAX_SLOTS];
    struct sharing sharing;
    struct order order;
    struct sim_store seen;
    uint32_t first_slot;
    int64_t wake_ns;
    bool has_news;
};

struct simulation {
    struct rng *rng;
    int64_t tick;
    uint32_t slot_count;
    uint32_t value_count; /* the slots have these in rotation */
    uint32_t host_count;
    struct sim_store store;
    struct sim_host hosts[SIM_MAX_HOSTS];
    bool is_adopted[SIM_MAX_SLOTS];
    const struct sim_worker *holders[SIM_MAX_SLOTS];
    int64_t returned[SIM_MAX_SLOTS];
    uint64_t serial;
    uint32_t writes; /* those that failed too */
    uint32_t moves;
    int64_t longest_wait;
};

struct simulation *sim_new(struct rng *rng, uint32_t host_count, uint32_t slot_count);
void sim_free(struct simulation *sim);
void sim_add_workers(struct simulation *sim, uint32_t host, uint32_t count, struct sim_job job);
void sim_keep_workers(struct simulation *sim, uint32_t host, uint32_t count);
/* Its counts start again from 0, and `longest_wait` includes those who are still waiting. */
void sim_run(struct simulation *sim, int64_t ticks);

#endif
