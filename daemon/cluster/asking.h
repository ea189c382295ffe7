/*
 * Turning what a daemon reports, which changes with every borrow, into a demand that changes
 * seldom, and deciding when the others must hear of it. It reads no clock and calls nobody.
 */
#ifndef SB_CLUSTER_ASKING_H
#define SB_CLUSTER_ASKING_H

#include "common/clock.h"
#include "daemon/cluster/plan.h"

/* A host that was served by a ticket keeps its slots this long, while it has use for them. */
#define TURN_NS (25 * SB_MS)

/* One host's view of the cluster at one moment. */
struct situation {
    struct plan_input input; /* with this host's demand as it is published */
    uint32_t self;
    const bool *is_given_up; /* for each slot: by the daemon, though etcd still names this host */
    bool is_stalled;
    int64_t now_ns;
    int64_t wake_ns; /* lowered to the time at which something is next due */
};

/* True if that time has come. Otherwise the caller will be woken for it. */
static inline bool is_due(int64_t at_ns, int64_t now_ns, int64_t *wake_ns)
{
    if (now_ns < at_ns && at_ns < *wake_ns)
        *wake_ns = at_ns;
    return now_ns >= at_ns;
}

/* Start from zeroes. */
struct asking {
    struct cluster_demand report;
    struct picks picks;
    struct picks all_picks;
    int64_t waiter_since_ns;
    int64_t failed_ticket; /* the last that brought only slots which do not work here */
    int64_t served_ns;     /* when the waiter of the published ticket went; else 0 */
    int64_t second_met_ns; /* since when the second ticket has had its slot; else 0 */
    int64_t picked_ns;     /* when a waiter with picks was last seen */

    uint32_t peaks[2]; /* of this window and the last */
    int64_t window_start_ns;
    unsigned doublings; /* of the window, one each time that a lower demand soon proved wrong */
    int64_t doubled_ns;
    int64_t lowered_ns;
};

/* Takes the picks. */
void asking_report(struct asking *asking, const struct cluster_demand *report, struct picks picks,
                   struct picks all_picks, int64_t now_ns);
/* So that what the daemon gave up of its own accord is not asked for again. */
void asking_forget_peaks(struct asking *asking);
int64_t asking_window_ns(const struct asking *asking);
void asking_free(struct asking *asking);

/* The slots among `picks` that this host can lend. */
uint32_t own_claims(const struct situation *situation, const struct picks *picks);
/* The same for a request, but only its different values count until those are enough. */
uint32_t claims_for(const struct situation *situation, uint32_t need, const struct picks *picks);
/* To be freed. */
struct demand asking_demand(struct asking *asking, struct situation *situation);
/* `share` is this host's in the plan that has `demand` in it. */
bool asking_must_publish(struct asking *asking, struct situation *situation,
                         const struct demand *demand, uint32_t share);

#endif
