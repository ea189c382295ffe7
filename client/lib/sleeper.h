/*
 * The sleeper: one thread for each handle, which waits for all of its pollable requests. It scans
 * for a request whose cell is woken (shm/loop.h), and tells the owner when that is worth finishing.
 * It never claims: that is left to the owner, so a cancel has nothing to give back.
 *
 * A request's wait is its owner's from when it is added, and again from when it is told. In between
 * it is the sleeper's. The thread starts with the first such hand-over, and ends when it is idle.
 */
#ifndef SB_LIB_SLEEPER_H
#define SB_LIB_SLEEPER_H

#include "client/lib/acquire.h"

enum sb_pending_state {
    SB_WITH_OWNER,
    SB_WITH_SLEEPER,
    SB_HELD_BACK, /* it has its ticket, but no cell yet */
};

struct sb_pending {
    /* Set by the owner, with the wait's scanner. */
    struct sb_wait wait;
    int timeout_ms;
    const char *const *values;       /* to pick from, or NULL; read only as it is made */
    bool may_hold_back;              /* rather than fill the pool's line */
    void (*before_answer)(void);     /* see sb_job_request() */
    void (*on_ready)(void *context); /* called with the sleeper locked, by any thread */
    void *context;

    int error; /* for the owner: why one that was held back could not join the line after all */

    enum sb_pending_state state;
    struct sb_group *group;
    TAILQ_ENTRY(sb_pending) link;
};

/* Takes a place in line. If this succeeds, sb_sleeper_remove() must follow. */
int sb_sleeper_add(struct slotbag *pool, struct sb_pending *request);
bool sb_sleeper_has(struct slotbag *pool, const struct sb_pending *request);
/* After a scan that found too little. */
int sb_sleeper_hand_over(struct slotbag *pool, struct sb_pending *request);
/* Leaves the line, whoever has the wait. on_ready() is not called once this has returned. */
void sb_sleeper_remove(struct slotbag *pool, struct sb_pending *request, int outcome);

/* As the handle is closed. */
void sb_sleeper_free(struct slotbag *pool);

#endif
