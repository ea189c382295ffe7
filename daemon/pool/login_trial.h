/*
 * Trying a client's password on the server. The trial makes one of the pool's own slots with it,
 * after destroying an idle one if none is vacant, so the server never counts more than `slots`.
 * A failure counts against the client, and not against the pool.
 *
 * Trials run one at a time, in order. All that have the same passwords share one result.
 */
#ifndef SB_POOL_LOGIN_TRIAL_H
#define SB_POOL_LOGIN_TRIAL_H

#include "common/settings.h"
#include "daemon/os/loop.h"
#include "daemon/pool/slot_state.h"

struct login_trial {
    const struct sb_settings *settings; /* they must last until on_done */
    /* Called once, from the loop or as the pool goes. -EHOSTDOWN if the dial failed. */
    void (*on_done)(struct login_trial *trial, int rc, const struct sb_error *error);
    int64_t deadline_ns; /* for finding a slot */
    bool is_optional;    /* it ends with -ETIMEDOUT as soon as every slot proves to be held */
    TAILQ_ENTRY(login_trial) link;
};

struct login_trials {
    TAILQ_HEAD(, login_trial) line;
    uint32_t count;
    struct policy *policy;
    struct timer *run_policy;
    struct timer timer;
    int64_t rest_until_ns;
    int64_t wanted_since_ns; /* when the search for a slot began */
    struct sb_error failure; /* the lifecycle sets it when the dial fails */
};

void login_trials_init(struct login_trials *all, struct policy *policy, struct timer *run_policy);
/* Tells those that wait to ask again. */
void login_trials_cancel(struct login_trials *all);

/* False if too many wait already. */
bool login_trials_add(struct login_trials *all, struct login_trial *trial);
/* For after each run of the policy. */
void login_trials_poll(struct login_trials *all);

bool logins_are_same(const struct sb_settings *a, const struct sb_settings *b);

#endif
