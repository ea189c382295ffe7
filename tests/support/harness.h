/*
 * One pool and a few children, the workers, that use it only when the test tells them to.
 *
 * Their clock stands still, a day ahead, so their sleeps never end and they never recheck until
 * the test says so. A lost wake-up is then no delay but a state that lasts, and is looked for as
 * soon as everyone is idle. The suite must include harness_clock.h.
 */
#ifndef TEST_HARNESS_H
#define TEST_HARNESS_H

#include "tests/support/child.h"
#include "tests/support/tracker.h"

#define HARNESS_TURN_NS                                                                            \
    (2 * SB_MS) /* longer than a watch or a usual turn, and far less than a recheck */

struct worker {
    struct child child;
    bool busy;    /* it has not finished its last step */
    bool stopped; /* set by whoever stops it */
    bool dead;
    int may_give; /* a failure that its step is allowed */
    int gave;
};

/* What the pool should be lending. */
struct expected_pool {
    uint32_t slots;
    uint32_t values; /* a bit for each token, whose values must be digits */
    bool has_queues; /* the four of messages.h */
    bool may_drop;   /* as many as the first queue counts as dropped */
    uint32_t lossy;  /* a mask of the queues that may drop any */
    /* For a pool with a lifecycle: what must be true of each slot as it is borrowed. */
    bool (*is_clean)(const struct slotbag_lease *lease);
};

struct harness {
    char pool[16];
    struct sb_bag bag;
    struct expected_pool expected;
    pid_t daemon;
    bool daemon_stopped; /* set by whoever stops it */
    bool someone_died;
    struct tracker *tracker;
    pid_t self; /* in a worker */
};

extern struct harness harness;

/* False outside a worker. */
bool harness_clock(struct timespec *now);

/* A new pool. May begin a new sandbox, to shed what earlier pools left. */
void harness_open(const char *const settings[], struct expected_pool expected);
/* Runs to the end, and fails unless everyone is served and the pool is whole. */
void harness_close(void);
/* Forgets the daemon, at the start of a test. */
void harness_reset(void);

struct worker *harness_non_member(void);  /* not yet a member */
struct worker *harness_idle_member(void); /* the first has joined already, so it needs no daemon */
struct worker *harness_holder(long slots);
struct worker *harness_waiter(long slots);
struct worker *harness_any_idle_worker(void);

/* Steps that record in the tracker what they borrow and return. */
child_step tracked_join;
child_step tracked_leave;
child_step tracked_borrow; /* timeout_ms */
child_step tracked_borrow_many;
child_step tracked_return;
child_step tracked_discard;
child_step tracked_borrow_all; /* all that can be had at once */

void harness_begin(struct worker *worker, child_step *step, long argument);
/* Returns when the step is done, or asleep in line. */
void harness_run(struct worker *worker, child_step *step, long argument);
void harness_kill(struct worker *worker);
void harness_kill_daemon(void);
void harness_stop_daemon(void);
void harness_continue_daemon(void);

void harness_await_idle(void);
/* Time passes, and each waiter rechecks once. */
void harness_recheck(void);
/* Time passes, and only those sleeps end that were set to end by then. */
void harness_pass_time(int64_t ns);
/* One that holds a slot returns it. False if none can. */
bool harness_return_one(void);
/* Until the daemon has removed the dead from its member table, and freed their seats. */
void harness_await_reclaims(void);

uint32_t harness_count_words(enum sb_state state);
bool harness_anyone_waits(void);
bool harness_is_stopped(pid_t pid);
/* One that is stopped may be between the word and the tracker, or leave work half done. */
bool harness_nobody_is_stopped(void);

/* Fails if a waiter sleeps beside enough slots or a message, or if the words and the tracker
 * disagree. A watcher is first given one turn. */
void harness_check(void);

#endif
