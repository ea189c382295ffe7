/*
 * Which slots should move between hosts. It is a pure function of what etcd holds, so hosts that
 * have seen the same revision agree on it without a word. Safety never depends on it.
 *
 * 1. Tickets each keep or gather what they need, whatever the shares: those of inner jobs first,
 *    and then the oldest. So a later ticket gives up what it has gathered, and two cannot deadlock.
 *    One that the free slots and those of living hosts cannot meet is passed over, and keeps its
 *    age.
 * 2. Hosts that want more get it poorest first: free slots, then those that their hosts do not
 *    want, and then those of the richest. That ends in max-min fair shares.
 * 3. Hosts whose waiters pick values get those.
 */
#ifndef SB_CLUSTER_PLAN_H
#define SB_CLUSTER_PLAN_H

#include "daemon/cluster/demand.h"
#include "daemon/os/cluster_message.h"

#define NO_HOST UINT32_MAX

struct plan_slot {
    uint32_t owner; /* an index of `hosts`, or NO_HOST if it is free */
    bool is_drained;
    uint64_t value;
};

struct plan_host {
    bool is_alive;
    const struct demand *demand;
};

struct plan_input {
    struct plan_slot *slots;
    uint32_t slot_count;
    struct plan_host *hosts; /* in an order that all agree on */
    uint32_t host_count;
    uint32_t first_slot; /* where to start looking; hosts need not agree on this */
    bool has_repeats;    /* some value is that of several slots */
};

enum plan_reason {
    FOR_TICKET,
    FOR_SHARE,
    FOR_PICKS,
};

/* Only its daemon knows which of a host's slots are idle, so any that suits may go for `slot`. */
struct plan_move {
    uint32_t slot;
    uint32_t from;
    uint32_t to;
    int64_t ticket;            /* the rank of the one that it is for, or 0 */
    const struct picks *picks; /* that will do */
    enum plan_reason reason;
    enum cluster_when when;
};

struct plan {
    struct plan_move *moves; /* the most urgent first */
    uint32_t move_count;
    uint32_t *shares; /* how many claims each host ends with */
    bool *is_kept;    /* for each slot: by its owner's ticket */

    struct picks *lacking; /* for each host: what would add to the different values that it needs */
    uint32_t host_count;
};

struct plan plan_make(const struct plan_input *input);
void plan_free(struct plan *plan);

static inline bool plan_takes_part(const struct plan_host *host)
{
    return host->is_alive && !host->demand->is_stalled;
}

/* Whether two slots with one value are of no more use to such a request than one. */
bool plan_values_must_differ(const struct plan_input *input, uint32_t need,
                             const struct picks *picks);

uint32_t plan_count_movable(const struct plan_input *input, const struct picks *picks);
/* Whether enough slots for its ticket are neither drained nor with hosts that take no part. */
bool plan_can_meet(const struct plan_input *input, const struct demand *demand);

#endif
