/*
 * The stages of a slot that has a lifecycle, and what moves it from one to the next. This is the
 * half of the policy that reacts to events; policy.h has the half that plans. Neither does any I/O
 * or reads a clock: they are told what has happened and when, and act through `policy_ops`.
 *
 *   UNMADE -> MAKING -> (CHECKING) -> STANDBY <-> CIRCULATING
 *      ^                                 ^  \      |  returned
 *      |                                 |   +-> CHECKING, RESETTING
 *      +---------- DESTROYING <----------+-- too old, idle, broken or withdrawn
 *
 * In every stage but CIRCULATING the slot's word is parked.
 */
#ifndef SB_POOL_SLOT_STATE_H
#define SB_POOL_SLOT_STATE_H

#include "common/clock.h"
#include "common/lease_end.h"
#include "daemon/kind/slot_op.h"
#include "daemon/pool/age.h"

#define FIRST_RETRY_NS (50 * SB_MS)
#define RETRY_DOUBLINGS 5 /* to 1.6 s */
#define JITTER_PARTS 4    /* a lifetime is cut by up to a quarter */

enum stage {
    STAGE_UNMADE,
    STAGE_STANDBY, /* made and idle, but it awaits a check, or enough others circulate */
    STAGE_CIRCULATING,
    /* From here on, an operation is under way. */
    STAGE_MAKING = SLOT_OP_MAKE,
    STAGE_CHECKING = SLOT_OP_CHECK,
    STAGE_RESETTING = SLOT_OP_RESET,
    STAGE_DESTROYING = SLOT_OP_DESTROY,
};

enum destroy_reason {
    DESTROY_IDLE,
    DESTROY_LIFETIME,
    DESTROY_USES,
    DESTROY_DISCARDED,
    DESTROY_HOLDER_DIED,
    DESTROY_FAILED,
    DESTROY_ABANDONED,
    DESTROY_WITHDRAWN,
    DESTROY_REFRESHED,
    DESTROY_REASONS,
};

/* Of making one slot with a client's login, as login_trial.h asks. */
enum trial {
    TRIAL_NONE,
    TRIAL_WANTED,
    TRIAL_HAS_SLOT, /* which is being destroyed to make room */
    TRIAL_UNDER_WAY,
    TRIAL_PASSED,
    TRIAL_FAILED,
};

/* A time of 0 is off. */
struct policy_rules {
    uint32_t min_idle;
    uint32_t max_idle;
    int64_t idle_timeout_ns;
    int64_t max_idle_time_ns;
    int64_t max_lifetime_ns;
    int64_t keepalive_ns;
    int64_t validate_after_ns;
    int64_t leak_after_ns;
    int64_t abandon_after_ns;
    bool is_fixed; /* the slots are given, not made: all are kept ready, and none is evicted */
    bool can_check;
    bool can_reset;
    bool can_revoke; /* a slot can be destroyed under a living holder */
    bool check_on_return;
    bool survives_death;
    bool fail_fast;
};

struct slot_state {
    struct age age;     /* of its lease, or of its idleness */
    int64_t checked_ns; /* when it was last used, or found sound */
    int64_t begun_ns;   /* when making it began */
    int64_t made_ns;
    uint16_t lifetime_share;
    uint8_t stage;
    uint8_t destroy_reason;
    bool in_service;
    bool is_kept; /* out of service, but not to be destroyed for that, or for its age */
    bool held;
    bool is_new;         /* it is being made, or has yet to pass its first check */
    bool replace;        /* make another when it has gone, whatever the demand */
    bool needs_check;    /* after its reset */
    bool needs_cleaning; /* it was used before the pool had a wipe or a reset */
    bool must_destroy;   /* when it comes back */
    bool reported;       /* this lease has been logged as a leak */
    bool abandoned;      /* this lease has passed abandon_after */
    bool failed;         /* the last try at making it failed */
    bool is_unwanted;    /* no waiter would get it, so it is treated as if nobody waited */
    bool is_slow;        /* its operation has taken so long that no waiter should count on it */
    bool just_ready; /* no time limit, however short, keeps it from being lent in the next run */
};

struct policy_ops {
    /* If it gives SLOT_OP_STARTED, policy_op_ended() must follow. */
    enum slot_op_result (*start)(void *context, uint32_t index, enum stage stage);
    void (*unpark)(void *context, uint32_t index);
    /* Parks the slot if it is idle. With `recall`, a held one will be parked at its return. */
    bool (*park)(void *context, uint32_t index, bool recall);
    void (*report_leak)(void *context, uint32_t index, int64_t held_ns);
    /* True if the lease is revoked, false if its holder is being killed instead. */
    bool (*abandon)(void *context, uint32_t index, int64_t held_ns);
    void *context;
};

struct policy {
    struct policy_rules rules;
    struct policy_ops ops;
    struct slot_state *slots;
    uint32_t count;
    uint32_t lendable; /* how many may circulate; capacity.h decides it */
    uint64_t random;   /* any seed */

    bool is_dormant;   /* nobody uses the pool: keep nothing, and make nothing but for a trial */
    bool has_pollers;  /* somebody who would not wait has been refused: keep one slot checked */
    uint32_t at_once;  /* how many may be made at a time */
    uint32_t failures; /* in a row */
    uint32_t last_tried;
    int64_t retry_ns;
    uint32_t first_use_failures; /* `failures`, as the last failure on first use left it */
    int64_t first_use_failed_ns;
    int64_t refreshed_ns;   /* slots that were begun before this are outdated; or 0 */
    bool replaces_outdated; /* whatever the demand */
    enum trial trial;
    uint32_t trial_slot;
    int64_t login_accepted_ns; /* when the server last took the pool's own login; or 0 */
    bool login_was_refused;    /* by a trial since then */
    uint64_t made;
    uint64_t destroyed[DESTROY_REASONS];
};

/* Takes on a slot that exists already, as CIRCULATING. */
void policy_adopt(struct policy *policy, uint32_t index, int64_t age_ns, int64_t now);

/* Notes a circulating slot's word. The same generation twice is the same lease, or no use. */
void policy_observe(struct policy *policy, uint32_t index, bool held, uint64_t generation,
                    int64_t now);
void policy_lease_ended(struct policy *policy, uint32_t index, enum sb_lease_end how, int64_t now);
void policy_op_ended(struct policy *policy, uint32_t index, bool succeeded, int64_t now);

/* Both follow the slot through as many operations as end at once. */
void slot_enter(struct policy *policy, uint32_t index, enum stage stage, int64_t now);
void slot_destroy(struct policy *policy, uint32_t index, enum destroy_reason reason, int64_t now);

bool slot_has_expired(const struct policy *policy, const struct slot_state *slot, int64_t now);

static inline bool slot_is_outdated(const struct policy *policy, const struct slot_state *slot)
{
    return policy->refreshed_ns && slot->begun_ns < policy->refreshed_ns;
}

static inline bool slot_is_on_trial(const struct policy *policy, uint32_t index)
{
    return policy->trial == TRIAL_UNDER_WAY && policy->trial_slot == index;
}

static inline void policy_note_login(struct policy *policy, int64_t now)
{
    policy->login_accepted_ns = now;
    policy->login_was_refused = false;
}

static inline bool has_lasted(int64_t since_ns, int64_t limit_ns, int64_t now)
{
    return limit_ns && now - since_ns >= limit_ns;
}

#endif
