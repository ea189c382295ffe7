#include "daemon/pool/cluster_run.h"

#include <string.h>
#include <sys/param.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/pool/deadline.h"

/* Borrows and returns raise no event, so what they do to the demand is sampled. */
#define SAMPLE_NS (100 * SB_MS)
#define BUSY_SAMPLE_NS (10 * SB_MS)
#define MOST_NOTICES 32 /* in that time */
#define LEAST_SAMPLE_NS (200 * SB_US)

static void describe_other_hosts(const struct cluster *cluster, struct sb_error *words)
{
    for (int silent = 1; silent >= 0; silent--) {
        for (uint32_t i = 0; i < cluster->host_count && strlen(words->text) < SB_PROBLEM_SIZE;
             i++) {
            const struct cluster_host *host = &cluster->hosts[i];
            if (host->claims && host->id != cluster->pool->record.host_id &&
                !!host->silent_since == silent)
                sb_fail(words, 0, "%s; %.40s has %u%s", words->text, host->name, host->claims,
                        silent ? " and is silent" : "");
        }
    }
}

static void explain_shortage(struct cluster *cluster)
{
    struct claims *claims = &cluster->claims;
    struct cluster_state state = cluster_state_of(cluster);
    struct sb_error words = {""};
    if (claims->count < claims->limit)
        sb_fail(&words, 0, "this host has %u of the cluster's %u", claims->count, claims->limit);
    if (*words.text && *state.why.text)
        sb_fail(&words, 0, "%s, and %s", words.text, state.why.text);
    else if (*words.text)
        describe_other_hosts(cluster, &words);
    struct sb_error shown;
    sb_printable(shown.text, SB_PROBLEM_SIZE, words.text);
    bool can_move = state.state == CLUSTER_JOINED || state.state == CLUSTER_JOINING;
    cluster->needs_update |=
        strcmp(shown.text, claims->shortage.text) != 0 || can_move != claims->can_move;
    claims->shortage = shown;
    claims->can_move = can_move;
}

static bool is_due(const struct cluster *cluster, const struct claim *claim)
{
    const struct pool *pool = cluster->pool;
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    /* A host that could not read the definition would only be given such a claim again. */
    bool is_unread = *cluster->unapplied_why.text && !cluster->unapplied.revision;
    bool is_obsolete = claim->is_obsolete && !is_unread;
    /* So that no claim on it anywhere means that nobody holds it. A made token stays, to be seen.
     */
    const struct sb_kind_traits *kind = sb_kind_traits(pool->settings.kind);
    bool is_drained = claim->is_drained && !(kind->is_made && kind->has_values);
    return (claim->is_leaving || is_obsolete || is_drained) &&
           slot_is_released(&pool->segment.bag, lifecycle, claim->index) &&
           !(lifecycle && claim->index != SB_NONE &&
             lifecycle_is_undestroyed(lifecycle, claim->index));
}

/* Each is out of the file first. True if it gave up any. */
static bool give_up(struct cluster *cluster, bool all)
{
    struct claims *claims = &cluster->claims;
    SB_AUTO_FREE struct cluster_claim *list = NULL;
    struct cluster_claims head = {0};
    for (uint32_t i = claims->count; cluster->link && i-- > 0;) {
        struct claim claim;
        if (!all && !is_due(cluster, &claims->list[i]))
            continue;
        if (!list && !(list = malloc((i + 1) * sizeof(*list))))
            break;
        claim = claims->list[i];
        bool is_lent_again =
            !all && !claim.is_obsolete && sb_kind_traits(cluster->pool->settings.kind)->is_fixed;
        claim.stored.last_lease = is_lent_again ? claim_last_lease(&claim, pool_bag(cluster->pool))
                                                : CLUSTER_WAS_RETURNED;
        struct sb_error error;
        if (claims_remove(claims, &claims->list[i], &error) < 0) {
            log_seldom("pool %s: %s", cluster->pool->name, error.text);
            break;
        }
        list[head.count++] = claim.stored;
        head.was_ordered |= claim.is_leaving && cluster->yield.order.part_count;
    }
    if (!head.count)
        return false;
    struct iovec parts[] = {{&head, sizeof(head)}, {list, head.count * sizeof(*list)}};
    cluster_link_send(cluster->link, CLUSTER_GAVE_UP, parts, SB_LENGTH(parts));
    cluster->gave_up++;
    cluster->yield.stands = false;
    cluster->needs_update = true;
    return true;
}

bool cluster_give_up_all(struct cluster *cluster)
{
    give_up(cluster, true);
    return !cluster->claims.count;
}

/* As when it was recalled for an order that others have met since. */
static bool has_slot_to_unpark(const struct cluster *cluster)
{
    const struct pool *pool = cluster->pool;
    uint32_t circulating = 0;
    for (uint32_t i = 0; i < cluster->claims.count; i++) {
        uint32_t index = cluster->claims.list[i].index;
        circulating +=
            index != SB_NONE && sb_read_word(&pool->segment.bag, index).state != SB_PARKED;
    }
    return circulating < pool->capacity.lendable;
}

static void update(struct cluster *cluster)
{
    struct capacity *capacity = &cluster->pool->capacity;
    explain_shortage(cluster);
    if (cluster->needs_update || capacity->is_adjusting ||
        (!capacity->lifecycle && has_slot_to_unpark(cluster)))
        capacity_update(capacity);
    else if (capacity->lifecycle)
        lifecycle_run(capacity->lifecycle);
    cluster->needs_update = false;
}

/* After the update, which may undo a recall. True if one has come back already. */
static bool recall(struct cluster *cluster)
{
    const struct sb_bag *bag = pool_bag(cluster->pool);
    bool any_is_back = false;
    for (uint32_t i = 0; i < cluster->claims.count; i++) {
        const struct claim *claim = &cluster->claims.list[i];
        if (!claim->is_recalled || claim->index == SB_NONE)
            continue;
        sb_slot_recall(bag, claim->index);
        any_is_back |= !sb_read_word(bag, claim->index).is_out;
    }
    return any_is_back;
}

/* Where the host's own borrowers contend, a request for each wait would cost more than the wait. */
static void choose_sampling(struct cluster *cluster, int64_t now)
{
    struct claims *claims = &cluster->claims;
    bool was_sampled = claims->is_sampled;
    if (claims->notices > MOST_NOTICES ||
        now - cluster->counted_ns > (was_sampled ? SAMPLE_NS : BUSY_SAMPLE_NS)) {
        claims->is_sampled = claims->notices > MOST_NOTICES;
        claims->notices = 0;
        cluster->counted_ns = now;
    }
    claims->is_sampled &= claims->serving > 0;
    cluster->needs_update |= claims->is_sampled != was_sampled;
}

static void sample_again(struct cluster *cluster, int64_t now)
{
    const struct cluster_demand *demand = &cluster->demand.numbers;
    const struct yield *yield = &cluster->yield;
    int64_t delay_ns = demand->members ? SAMPLE_NS : INT64_MAX;
    /* Another host may be waiting to hear that the waiter has taken what this host just got. */
    if (demand->need || cluster->claims.is_sampled)
        delay_ns = MIN(BUSY_SAMPLE_NS, (now - cluster->demand.got_ns) / 2);
    for (uint32_t i = 0; yield->stands && i < yield->order.part_count; i++)
        delay_ns = MIN(delay_ns, yield->parts[i].head.when == CLUSTER_UNUSED
                                     ? MIN(SAMPLE_NS, MAX(yield->order.unused_ns / 2, SB_MS))
                                     : BUSY_SAMPLE_NS);
    if (delay_ns != INT64_MAX)
        timer_start(&cluster->claims.timer, MAX(delay_ns, LEAST_SAMPLE_NS));
}

static bool has_new_claims(const struct cluster *cluster)
{
    return cluster->needs_update && cluster->claims.count &&
           cluster->claims.list[cluster->claims.count - 1].index == SB_NONE;
}

void cluster_run(struct cluster *cluster)
{
    struct pool *pool = cluster->pool;
    int64_t now = sb_now_ns();
    /* A claim that has no slot yet would look as if nothing could be using it. */
    if (has_new_claims(cluster))
        update(cluster);
    demand_read(&cluster->demand, pool, now);
    cluster->needs_update |= yield_choose(&cluster->yield, pool, &cluster->demand, now);
    cluster->demand.numbers.can_obey_timeout = pool_can_obey_timeout(pool);
    if (cluster->link)
        demand_send(&cluster->demand, pool, cluster->link);
    give_up(cluster, false);
    _Atomic uint32_t *on_demand = &sb_header(pool_bag(pool))->on_demand;
    bool was_on_demand = atomic_load(on_demand);
    choose_sampling(cluster, now);
    update(cluster);
    /* (W) with ask_for_more(): a waiter who came since the line was read is found by one more run.
     */
    bool is_unfinished = !was_on_demand && atomic_load(on_demand);
    is_unfinished |= give_up(cluster, false);
    is_unfinished |= recall(cluster);
    timer_stop(&cluster->claims.timer);
    if (is_unfinished)
        timer_start(&cluster->claims.timer, LEAST_SAMPLE_NS);
    sample_again(cluster, now);
}

void cluster_want_nothing(struct cluster *cluster)
{
    struct demand *demand = &cluster->demand;
    *demand = (struct demand){.numbers = {.members = cluster->pool->members.count,
                                          .can_obey_timeout = pool_can_obey_timeout(cluster->pool)},
                              .sent_sum = demand->sent_sum};
    if (cluster->link)
        demand_send(demand, cluster->pool, cluster->link);
}

static void give_up_unused(struct cluster *cluster)
{
    struct pool *pool = cluster->pool;
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    capacity_update(&pool->capacity);
    yield_free(&cluster->yield);
    for (uint32_t i = 0; i < cluster->claims.count; i++) {
        struct claim *claim = &cluster->claims.list[i];
        claim->is_leaving = sb_kind_traits(pool->settings.kind)->is_fixed ||
                            slot_is_released(pool_bag(pool), lifecycle, claim->index);
    }
    capacity_update(&pool->capacity);
    give_up(cluster, false);
}

void clusters_give_up_unused(void)
{
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        if (!pool->cluster || !pool->cluster->link)
            continue;
        if (pool_is_open(pool) && !pool->members.count)
            give_up_unused(pool->cluster);
        cluster_send_kept_claims(pool->cluster);
    }
}
