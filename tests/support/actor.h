/* A child process that has a pool open and does what the test tells it, one step at a time. */
#ifndef TEST_ACTOR_H
#define TEST_ACTOR_H

#include "tests/support/pools.h"

#define ACTOR_LEASES 64

/* The actor's own state, as its steps see it. */
struct role {
    struct slotbag *pool;
    struct slotbag_lease leases[ACTOR_LEASES]; /* a stack */
    size_t held;
};

/* Any function of the test program: the actor is its fork. */
typedef int actor_step(struct role *role, long argument);

struct actor {
    pid_t pid;
    int channel;
};

/* What a step gave, with the actor's newest lease and its last error. */
struct report {
    int rc;
    uint32_t index;
    uint32_t flags;
    char value[SB_VALUE_SIZE];
    char errmsg[400];
};

/* Returns once the pool is open. With NULL it opens none, until step_open. */
struct actor actor_start(const char *pool);

void actor_begin(struct actor actor, actor_step *step, long argument);
struct report actor_finish(struct actor actor);
bool actor_is_done(struct actor actor);
struct report actor_do(struct actor actor, actor_step *step, long argument);

actor_step step_open;        /* the name, which must be older than the actor */
actor_step step_borrow;      /* timeout_ms */
actor_step step_borrow_many; /* how many; waits without limit */
actor_step step_return;      /* its newest lease */
actor_step step_return_all;
actor_step step_close;

/* A new actor that holds this many slots. */
struct actor holder(const char *pool, size_t slots);
/* A new actor that is in the pool's line, asking for this many. actor_finish() gives its lease. */
struct actor waiter(const char *pool, size_t slots);
/* The same, for any step that waits. */
struct actor actor_in_line(const char *pool, actor_step *step, long argument);

/* Waiters that have armed their cells, read from the segment. */
uint32_t waiters_in(const struct sb_bag *bag);

#endif
