/* Joins the policy to a pool's words, and to the operations of its kind of slot. */
#ifndef SB_POOL_LIFECYCLE_H
#define SB_POOL_LIFECYCLE_H

#include "daemon/kind/ops.h"
#include "daemon/pool/login_trial.h"
#include "daemon/pool/member.h"
#include "daemon/pool/policy.h"

/* What the lifecycle remembers of a slot, besides the policy's state and the kind's resource. */
struct slot_marks {
    int64_t op_started_ns;
    uint64_t made_generation;
    uint64_t unparked_generation;
    bool is_stuck;    /* its destruction goes on, and the kind has said why */
    bool lacks_claim; /* in a cluster, so another host may have it */
};

struct lifecycle {
    struct policy policy;
    struct kind_context kind;
    const struct kind_ops *ops;
    struct members *members;
    struct timer *timer; /* when it fires, its owner calls lifecycle_run() or lifecycle_clear() */
    struct slot_marks *marks;
    uint32_t room[3]; /* of the three arrays */
    uint32_t unmet_demand;
    int64_t unmet_until_ns;
    int64_t last_check_ns; /* how long the last check that passed took */
    struct sb_error cause; /* of the last failure */
    struct sb_error earlier_cause;
    struct sb_error drains; /* which values capacity.h keeps out of service, and why; or "" */
    bool lacks_claims;      /* asking the cluster may bring more slots */
    bool cause_is_logged;
    bool cause_is_unclaimed; /* no failure has been reported since it was given */
    uint64_t made_when_failing;
    struct login_trials trials;
};

/* Of `kind`, the caller sets the name, the record, the settings, the environments and the segment.
 */
int lifecycle_new(struct kind_context kind, struct members *members, struct timer *timer,
                  struct lifecycle **made, struct sb_error *error);
void lifecycle_free(struct lifecycle *lifecycle);

/* Gets the memory for this many slots, so that lifecycle_update() cannot fail. */
int lifecycle_reserve(struct lifecycle *lifecycle, uint32_t size, struct sb_error *error);
/* Takes on the pool's settings, and adopts the slots that it has not seen before. */
void lifecycle_update(struct lifecycle *lifecycle, uint32_t size);

/* Reads the words, runs the policy, and publishes whether making slots works. Needs a segment. */
void lifecycle_run(struct lifecycle *lifecycle);

/* For a pool with no segment: destroys what was made. False while that is under way. */
bool lifecycle_clear(struct lifecycle *lifecycle);

/* Whether nothing is made, or being done, in this slot. */
bool lifecycle_is_vacant(const struct lifecycle *lifecycle, uint32_t index);
/* Whether the slot has been made, and is not being destroyed. */
bool lifecycle_is_made(const struct lifecycle *lifecycle, uint32_t index);
/* The connection that the slot's holder may have, or -1. */
int lifecycle_connection(const struct lifecycle *lifecycle, uint32_t index);

/* How many slots in service could not be made at the last try. */
uint32_t lifecycle_count_failed(const struct lifecycle *lifecycle);

/* Whether a vacant slot still has a token, since its `destroy` failed. */
bool lifecycle_is_undestroyed(const struct lifecycle *lifecycle, uint32_t index);
/* Has the next lifecycle_clear() try again what could not be destroyed. */
void lifecycle_retry_destroying(struct lifecycle *lifecycle);
/* Gives how many slots could not be destroyed, and lists as many of their values as fit. */
uint32_t lifecycle_list_undestroyed(const struct lifecycle *lifecycle, char *list, size_t size);

#endif
