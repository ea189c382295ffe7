/*
 * One pool and a few members of it, the players, among whom nothing happens by itself.
 *
 * Their clock stands still, a day ahead, so their sleeps never end and they never recheck until
 * the test says so. A lost wake-up is then no delay but a state that lasts, and is looked for as
 * soon as everyone has come to rest. The suite must define clock_gettime() by stage_clock().
 */
#ifndef TEST_STAGE_H
#define TEST_STAGE_H

#include "tests/support/actor.h"

struct player {
    struct actor actor;
    bool busy;    /* it has not finished its last step */
    bool stopped; /* set by whoever stops it */
    bool dead;
    int may_give; /* a failure that its step is allowed */
    int gave;
};

/* What the pool should be lending. */
struct stock {
    uint32_t slots;
    uint32_t values; /* a bit for each token, whose values must be digits */
    bool has_queues; /* those of post.h */
    bool may_drop;
    /* For a pool with a lifecycle: what must be true of each slot as it is borrowed. */
    bool (*is_clean)(const struct slotbag_lease *lease);
};

struct stage {
    char pool[16];
    struct sb_bag bag;
    struct stock stock;
    pid_t daemon;
    bool daemon_stopped; /* set by whoever stops it */
};

extern struct stage stage;

/* False outside a player. */
bool stage_clock(struct timespec *now);

/* A new pool. May begin a new sandbox, to shed what earlier stages left. */
void stage_open(const char *const settings[], struct stock stock);
/* Plays to the end, and fails unless everyone is served and the pool is whole. */
void stage_close(void);
/* Forgets the daemon, at the start of a test. */
void stage_reset(void);

struct player *stage_outsider(void); /* not yet a member */
struct player *stage_idler(void);    /* the first has joined already, so it needs no daemon */
struct player *stage_holder(long slots);
struct player *stage_waiter(long slots);
struct player *stage_receiver(long queue); /* with a message if there is one, else in line */

/* Steps that keep the ledger. */
actor_step play_join;
actor_step play_leave;
actor_step play_borrow; /* timeout_ms */
actor_step play_borrow_many;
actor_step play_return;
actor_step play_discard;
actor_step play_grab;    /* all that can be had at once */
actor_step play_send;    /* its newest lease, to this queue */
actor_step play_post;    /* borrows without waiting, and sends to this queue */
actor_step play_receive; /* from this queue */
actor_step play_collect; /* receives and returns all that can be had at once */

void stage_begin(struct player *player, actor_step *step, long argument);
/* Returns when the step is done, or asleep in line. */
void stage_play(struct player *player, actor_step *step, long argument);
void stage_kill(struct player *player);
void stage_kill_daemon(void);

void stage_rest(void);
/* Time passes, and each waiter rechecks once. */
void stage_recheck(void);
/* One that holds a slot returns it. False if none can. */
bool stage_return_one(void);
/* Until the daemon has struck the dead off its roll. */
void stage_await_burials(void);

uint32_t stage_count_words(enum sb_state state);
bool stage_anyone_waits(void);

/* Fails if a waiter sleeps beside enough slots or a message, or if the words and the ledger
 * disagree. */
void stage_check(void);

#endif
