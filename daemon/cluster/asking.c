#include "daemon/cluster/asking.h"

#include <sys/param.h>

#include "common/clock.h"

#define SHORTEST_WINDOW_NS (100 * SB_MS)
#define MAX_DOUBLINGS 3
#define REGRET_NS (2 * SB_SECOND)
#define CALM_NS (60 * SB_SECOND)
/* A waiter behind its own host's long jobs gets a ticket too, since others' may be short. */
#define OVERDUE_NS (10 * SB_SECOND)
/* But what an inner job waits behind may be its own outer job. */
#define NESTED_OVERDUE_NS (100 * SB_MS)
/* A ticket that has been served usually goes with the next move, for no write of its own. */
#define SERVED_TICKET_NS (100 * SB_MS)
#define SECOND_TICKET_NS (100 * SB_MS)

static uint32_t bounded(uint64_t slots)
{
    return (uint32_t)MIN(slots, SB_MAX_SLOTS);
}

static uint32_t present_want(const struct asking *asking)
{
    return bounded((uint64_t)asking->report.held + asking->report.waiting);
}

int64_t asking_window_ns(const struct asking *asking)
{
    return SHORTEST_WINDOW_NS << asking->doublings;
}

static uint32_t peak_want(struct asking *asking, int64_t now_ns)
{
    int64_t windows = (now_ns - asking->window_start_ns) / asking_window_ns(asking);
    if (windows > 0) {
        asking->peaks[1] = windows == 1 ? asking->peaks[0] : present_want(asking);
        asking->peaks[0] = present_want(asking);
        asking->window_start_ns += windows * asking_window_ns(asking);
        if (now_ns - asking->doubled_ns > CALM_NS && asking->doublings) {
            asking->doublings--;
            asking->doubled_ns = now_ns;
        }
    }
    return MAX(asking->peaks[0], asking->peaks[1]);
}

void asking_report(struct asking *asking, const struct cluster_demand *report, struct picks picks,
                   struct picks all_picks, int64_t now_ns)
{
    uint32_t peak = peak_want(asking, now_ns);
    if (report->waiter != asking->report.waiter || !report->need != !asking->report.need)
        asking->waiter_since_ns = now_ns;
    if (asking->report.picking)
        asking->picked_ns = now_ns;
    asking_free(asking);
    asking->report = *report;
    asking->picks = picks;
    asking->all_picks = all_picks;
    asking->peaks[0] = MAX(asking->peaks[0], present_want(asking));
    if (present_want(asking) > peak && asking->lowered_ns &&
        now_ns - asking->lowered_ns < REGRET_NS) {
        asking->doublings = MIN(asking->doublings + 1, MAX_DOUBLINGS);
        asking->doubled_ns = now_ns;
        asking->lowered_ns = 0;
    }
}

void asking_forget_peaks(struct asking *asking)
{
    asking->peaks[0] = asking->peaks[1] = present_want(asking);
}

void asking_free(struct asking *asking)
{
    picks_free(&asking->picks);
    picks_free(&asking->all_picks);
}

static bool can_lend(const struct situation *situation, uint32_t index, const struct picks *picks)
{
    const struct plan_slot *slot = &situation->input.slots[index];
    return slot->owner == situation->self && !slot->is_drained && !situation->is_given_up[index] &&
           picks_allow(picks, slot->value);
}

uint32_t own_claims(const struct situation *situation, const struct picks *picks)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < situation->input.slot_count; i++)
        count += can_lend(situation, i, picks);
    return count;
}

uint32_t claims_for(const struct situation *situation, uint32_t need, const struct picks *picks)
{
    if (!plan_values_must_differ(&situation->input, need, picks))
        return own_claims(situation, picks);
    SB_AUTO_PICKS struct picks values = {0};
    for (uint32_t i = 0; i < situation->input.slot_count && values.count < need; i++)
        if (can_lend(situation, i, picks))
            picks_add(&values, situation->input.slots[i].value);
    return values.count < need ? values.count : own_claims(situation, picks);
}

static bool has_come(struct situation *situation, int64_t at_ns)
{
    return is_due(at_ns, situation->now_ns, &situation->wake_ns);
}

static const struct demand *published_by(const struct situation *situation)
{
    return situation->input.hosts[situation->self].demand;
}

/* True if all that the ticket can bring has come, and too little of it works on this host. */
static bool has_failed(const struct asking *asking, const struct situation *situation,
                       const struct demand *demand, uint32_t claims)
{
    if (claims < demand->need || claims >= (uint64_t)demand->need + asking->report.failed)
        return false;
    return (demand->extra && claims >= demand->need + demand->extra) ||
           plan_count_movable(&situation->input, &asking->picks) <= claims;
}

static void add_ticket(struct asking *asking, struct situation *situation, struct demand *demand)
{
    const struct demand *published = published_by(situation);
    uint32_t need = bounded(asking->report.need);
    if (!need)
        return;
    uint32_t claims = claims_for(situation, need, &asking->picks);
    if (published->ticket && published->ticket != asking->failed_ticket &&
        published->waiter == asking->report.waiter) {
        demand->ticket = published->ticket;
        demand->extra = published->extra;
    } else if (claims < need) {
        demand->ticket = NEW_TICKET;
    }
    int64_t overdue_ns = asking->report.is_nested ? NESTED_OVERDUE_NS : OVERDUE_NS;
    /* It asks for one waiter's worth beyond what is out, so each ticket is raised at most once. */
    if (claims >= need && !demand->extra && asking->report.held &&
        has_come(situation, asking->waiter_since_ns + overdue_ns)) {
        demand->ticket = demand->ticket ?: NEW_TICKET;
        demand->extra = MIN(claims, asking->report.held);
    }
    if (!demand->ticket)
        return;
    demand->need = need;
    /* Those slots may work on other hosts, which the ticket would keep from them for ever. */
    if (has_failed(asking, situation, demand, claims)) {
        asking->waiter_since_ns = situation->now_ns;
        asking->failed_ticket = published->ticket;
        *demand = (struct demand){.want = demand->want};
        return;
    }
    demand->waiter = asking->report.waiter;
    demand->is_nested = asking->report.is_nested;
    demand->picks = picks_copy(&asking->picks);
}

/* False if no waiter but the oldest has a use for any slot that the oldest has none for. */
static bool find_second_picks(const struct asking *asking, struct picks *picks)
{
    if (asking->report.waiting > (asking->picks.count ? 0 : asking->report.need))
        return true;
    for (uint32_t i = 0; i < asking->all_picks.count; i++)
        if (!asking->picks.count || !picks_allow(&asking->picks, asking->all_picks.values[i]))
            picks_add(picks, asking->all_picks.values[i]);
    return picks->count;
}

/* The daemon does not say when any but its oldest waiter is served, so this lasts for one turn. */
static void add_second_ticket(struct asking *asking, struct situation *situation,
                              struct demand *demand)
{
    int64_t met_ns = asking->second_met_ns;
    asking->second_met_ns = 0;
    bool is_stuck = (demand->picks.count &&
                     claims_for(situation, demand->need, &demand->picks) < demand->need) ||
                    !plan_can_meet(&situation->input, demand);
    if (!is_stuck || !has_come(situation, asking->waiter_since_ns + SECOND_TICKET_NS) ||
        !find_second_picks(asking, &demand->second_picks))
        return;
    int64_t published = published_by(situation)->second_ticket;
    if (!own_claims(situation, &demand->second_picks)) {
        demand->second_ticket = published ?: NEW_TICKET;
    } else if (published) {
        asking->second_met_ns = met_ns ?: situation->now_ns;
        demand->second_ticket =
            has_come(situation, asking->second_met_ns + TURN_NS) ? 0 : published;
    }
    if (!demand->second_ticket)
        picks_free(&demand->second_picks);
}

struct demand asking_demand(struct asking *asking, struct situation *situation)
{
    if (situation->is_stalled)
        return (struct demand){.is_stalled = true};
    struct demand demand = {.want = peak_want(asking, situation->now_ns)};
    if (demand.want > present_want(asking))
        has_come(situation, asking->window_start_ns + asking_window_ns(asking));
    add_ticket(asking, situation, &demand);
    add_second_ticket(asking, situation, &demand);
    /* The share of a waiter that cannot be served would lie idle. */
    uint32_t picking = asking->report.picking;
    uint32_t *counted_in = demand.picks.count ? &picking : &demand.want;
    if (!plan_can_meet(&situation->input, &demand))
        *counted_in -= MIN(*counted_in, demand.need);
    const struct demand *published = published_by(situation);
    if (picking && asking->all_picks.count) {
        uint32_t claims = own_claims(situation, &asking->all_picks);
        demand.picked_want = bounded((uint64_t)MIN(claims, asking->report.held) + picking);
        demand.all_picks = picks_copy(&asking->all_picks);
    } else if (published->picked_want &&
               !has_come(situation, asking->picked_ns + asking_window_ns(asking))) {
        demand.picked_want = published->picked_want;
        demand.all_picks = picks_copy(&published->all_picks);
    }
    return demand;
}

static uint32_t shortfall(uint32_t want, uint32_t claims)
{
    return want > claims ? want - claims : 0;
}

static bool ticket_is_news(struct asking *asking, struct situation *situation,
                           const struct demand *demand)
{
    const struct demand *published = published_by(situation);
    if (demand->ticket || !published->ticket) {
        asking->served_ns = 0;
        return demand->ticket != published->ticket || demand->need != published->need ||
               demand->extra != published->extra;
    }
    asking->served_ns = asking->served_ns ?: situation->now_ns;
    return claims_for(situation, published->need, &published->picks) <
               published->need + published->extra ||
           has_come(situation, asking->served_ns + SERVED_TICKET_NS);
}

static bool picks_are_news(const struct situation *situation, const struct demand *demand)
{
    const struct demand *published = published_by(situation);
    if (!demand->picked_want)
        return published->picked_want > own_claims(situation, &published->all_picks);
    bool is_covered = published->picked_want >= demand->picked_want;
    for (uint32_t i = 0; i < demand->all_picks.count; i++)
        is_covered &= picks_allow(&published->all_picks, demand->all_picks.values[i]);
    bool is_too_wide = published->all_picks.count > demand->all_picks.count &&
                       published->picked_want <= own_claims(situation, &published->all_picks);
    return demand->picked_want > own_claims(situation, &demand->all_picks) &&
           (!is_covered || is_too_wide);
}

static bool want_is_news(const struct situation *situation, const struct demand *demand,
                         uint32_t share)
{
    const struct demand *published = published_by(situation);
    if (demand->want == published->want)
        return false;
    uint32_t claims = own_claims(situation, &(struct picks){0});
    uint32_t is = shortfall(demand->want, claims);
    uint32_t was = shortfall(published->want, claims);
    if (is > was + was / 4 || (was && is <= was / 4))
        return true;
    /* Otherwise only if the others would reckon wrongly with this host. */
    struct demand as_published = *demand;
    as_published.want = published->want;
    situation->input.hosts[situation->self].demand = &as_published;
    struct plan plan = plan_make(&situation->input);
    situation->input.hosts[situation->self].demand = published;
    bool differs = plan.shares[situation->self] != share;
    plan_free(&plan);
    return differs;
}

bool asking_must_publish(struct asking *asking, struct situation *situation,
                         const struct demand *demand, uint32_t share)
{
    const struct demand *published = published_by(situation);
    if (demand->is_stalled || published->is_stalled)
        return demand->is_stalled != published->is_stalled;
    if (ticket_is_news(asking, situation, demand) || picks_are_news(situation, demand) ||
        demand->second_ticket != published->second_ticket ||
        !picks_are_same(&demand->second_picks, &published->second_picks))
        return true;
    bool is_news = want_is_news(situation, demand, share);
    if (is_news && demand->want < published->want)
        asking->lowered_ns = situation->now_ns;
    return is_news;
}
