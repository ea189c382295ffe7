/* A child process that has a pool open and does what the test tells it, one step at a time. */
#ifndef TEST_CHILD_H
#define TEST_CHILD_H

#include "tests/support/pools.h"

#define CHILD_LEASES 64

/* The child's own state, as its steps see it. */
struct child_state {
    struct slotbag *pool;
    struct slotbag_lease leases[CHILD_LEASES]; /* a stack */
    size_t held;
};

/* Any function of the test program: the child is its fork. */
typedef int child_step(struct child_state *state, long argument);

struct child {
    pid_t pid;
    int channel;
};

/* What a step gave, with the child's newest lease and its last error. */
struct step_result {
    int rc;
    uint32_t index;
    uint32_t flags;
    char value[SB_VALUE_SIZE];
    char errmsg[400];
};

/* Returns once the pool is open. With NULL it opens none, until step_open. */
struct child child_start(const char *pool);

void child_begin(struct child child, child_step *step, long argument);
struct step_result child_finish(struct child child);
bool child_is_done(struct child child);
struct step_result child_do(struct child child, child_step *step, long argument);

child_step step_open;        /* the name, which must be older than the child */
child_step step_borrow;      /* timeout_ms */
child_step step_borrow_many; /* how many; waits without limit */
child_step step_return;      /* its newest lease */
child_step step_return_all;
child_step step_discard; /* its newest lease */
child_step step_close;
child_step step_use_handle; /* a pool that the test had open when it started the child */
child_step step_rename;     /* its comm */
child_step step_fill;       /* its newest buffer, with this byte */
child_step step_is_filled;  /* the same; gives -EBADMSG if it is not */
child_step step_exec_sleep; /* there is no result */
child_step step_exit;       /* with this status; there is no result */

/* A new child that holds this many slots. */
struct child holder(const char *pool, size_t slots);
/* A new child that is in the pool's line, asking for this many. child_finish() gives its lease. */
struct child waiter(const char *pool, size_t slots);
/* The same, for any step that waits. */
struct child child_in_line(const char *pool, child_step *step, long argument);

/* Sets its comm, and gives it back. */
struct child named(struct child child, const char *name);

/* Waiters that have armed their cells, read from the segment. */
uint32_t waiters_in(const struct sb_bag *bag);

#endif
