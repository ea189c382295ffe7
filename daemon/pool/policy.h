/*
 * The lifecycle's decisions, for every kind of slot. It does no I/O and reads no clock: it is told
 * what has happened and what time it is, and acts through `hands`.
 *
 *   UNMADE -> MAKING -> (CHECKING) -> RESTING <-> LIVE
 *      ^                                 ^  \      |  returned
 *      |                                 |   +-> CHECKING, RESETTING
 *      +---------- DESTROYING <----------+-- too old, idle, broken or withdrawn
 *
 * A slot circulates only while it is LIVE. In every other stage its word is parked.
 */
#ifndef SB_POOL_POLICY_H
#define SB_POOL_POLICY_H

#include <stdbool.h>
#include <stdint.h>

#include "common/lease_end.h"

enum stage {
    STAGE_UNMADE,
    STAGE_RESTING, /* made and idle, but not lent: it awaits a check, or the pool has no room */
    STAGE_LIVE,
    STAGE_MAKING, /* from here on, a chore is under way */
    STAGE_CHECKING,
    STAGE_RESETTING,
    STAGE_DESTROYING,
};

enum fate {
    FATE_IDLE,
    FATE_LIFETIME,
    FATE_USES,
    FATE_DISCARDED,
    FATE_HOLDER_DIED,
    FATE_FAILED,
    FATE_ABANDONED,
    FATE_WITHDRAWN,
    FATE_COUNT,
};

/* A time of 0 is off. */
struct rules {
    uint32_t room; /* how many may circulate */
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
    bool check_on_return;
    bool survives_death;
    bool fail_fast;
};

struct thing {
    int64_t since_ns;   /* held, or idle, since */
    int64_t checked_ns; /* last used, or found sound */
    int64_t made_ns;
    uint64_t generation;
    uint16_t lifetime_share;
    uint8_t stage;
    uint8_t fate;
    bool in_service;
    bool held;
    bool newborn;  /* made, and yet to pass its first check */
    bool replace;  /* make another when it has gone, whatever the demand */
    bool suspect;  /* check it after its reset */
    bool doomed;   /* destroy it when it comes back */
    bool reported; /* this lease, as a leak */
    bool abandoned;
    bool failed;     /* the last try at making it did */
    bool unclean;    /* it was used before there was a wipe or a reset, and must have one */
    bool just_ready; /* no time limit, however short, keeps it from being lent in the next run */
};

enum chore_result {
    CHORE_FAILED,
    CHORE_DONE,
    CHORE_STARTED, /* policy_chore_done() will tell */
};

struct hands {
    /* Does the chore of the thing's stage. */
    enum chore_result (*start)(void *context, uint32_t index, enum stage chore);
    void (*lend)(void *context, uint32_t index);
    /* Parks it if it is still idle. If not, and `insist`, it is to come back at its return. */
    bool (*take)(void *context, uint32_t index, bool insist);
    void (*report_leak)(void *context, uint32_t index, int64_t held_ns);
    /* True if the lease is revoked, false if its holder is being killed instead. */
    bool (*abandon)(void *context, uint32_t index, int64_t held_ns);
    void *context;
};

struct policy {
    struct rules rules;
    struct hands hands;
    struct thing *things;
    uint32_t count;
    uint64_t random; /* any seed */

    bool has_pollers;  /* somebody who would not wait has been refused: keep one slot checked */
    uint32_t at_once;  /* how many may be made at a time */
    uint32_t failures; /* in a row */
    uint32_t last_tried;
    int64_t retry_ns;
    uint32_t stillbirths; /* the failures, as the last of these left them */
    int64_t stillborn_ns;
    uint64_t made;
    uint64_t destroyed[FATE_COUNT];
};

/* Takes on a slot that exists already, as LIVE. */
void policy_adopt(struct policy *policy, uint32_t index, int64_t age_ns, int64_t now);

/* What a LIVE slot's word says. The same generation twice running is the same lease, or no use. */
void policy_see(struct policy *policy, uint32_t index, bool held, uint64_t generation, int64_t now);
void policy_came_back(struct policy *policy, uint32_t index, enum sb_lease_end how, int64_t now);
void policy_chore_done(struct policy *policy, uint32_t index, bool succeeded, int64_t now);

/* Acts on all that it has been told, for waiters who want `demand` slots. Gives when to call again.
 */
int64_t policy_run(struct policy *policy, uint32_t demand, int64_t now);

/* Whether more demand could bring another slot into circulation. */
bool policy_can_supply(const struct policy *policy);

/* Whether the last try at making a slot failed, and the pool is short for it. */
bool policy_is_failing(const struct policy *policy);
/* Whether this slot is missing because making it fails, or is likely to. */
bool policy_slot_is_failing(const struct policy *policy, uint32_t index);
uint32_t policy_free_count(const struct policy *policy);

const char *policy_fate_name(enum fate fate);

#endif
