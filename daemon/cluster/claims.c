#include "daemon/cluster/claims.h"

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/writes.h"

/* A host that asked this lately is no likelier to be dead than one that has just taken an offer. */
#define JUST_ASKED_NS (25 * SB_MS)

static void put_claim(struct write *write, const char *key, uint32_t to)
{
    const struct helper *helper = write->helper;
    const struct held *held = find_held(helper, key);
    enum cluster_last_lease last_lease =
        held ? held->claim.last_lease : view_claim(&helper->view, &helper->mirror, key).last_lease;
    if (to == NO_HOST) {
        free_claim(write, key, last_lease);
        return;
    }
    const struct host *host = &helper->view.hosts[to];
    bool is_offer = to != helper->self && helper->now_ns - host->demanded_ns > JUST_ASKED_NS;
    if_unchanged(write, key);
    put_lasting(write, key, claim_text(host, is_offer, last_lease));
}

static bool is_own(const struct helper *helper, struct claim claim)
{
    return claim.host == helper->self && !claim.is_offer;
}

/* Whatever was written before a recovery began may be from the backup. */
static bool is_trusted(const struct helper *helper, struct claim claim)
{
    return claim.host != NO_HOST && !claim.is_offer &&
           (!helper->view.is_recovering || claim.revision > helper->view.recovery_revision);
}

static void free_stale_claims(struct write *write, bool may_write, bool *is_reconciled)
{
    struct helper *helper = write->helper;
    for (uint32_t i = 0; helper->view.is_recovering && i < helper->definition.slot_count; i++) {
        const char *key = helper->definition.slots[i].key;
        struct claim claim = helper->view.claims[i];
        if (claim.host != helper->self || is_trusted(helper, claim) || find_held(helper, key))
            continue;
        *is_reconciled = false;
        if (may_write && has_room(write))
            put_claim(write, key, NO_HOST);
    }
}

bool claims_reconcile(struct helper *helper)
{
    bool may_write = can_write(helper);
    bool is_reconciled = true;
    struct write write = {.helper = helper};
    struct claim_list lost = {0};
    for (uint32_t i = helper->held_count; i-- > 0;) {
        struct held *held = &helper->held[i];
        struct claim claim = view_claim(&helper->view, &helper->mirror, held->key);
        if (held->is_given_up) {
            if (!is_own(helper, claim) || !is_trusted(helper, claim) ||
                (held->tried && claim.revision != held->tried))
                remove_held(helper, held);
        } else if (!is_trusted(helper, claim)) {
            is_reconciled = false;
            if (may_write && has_room(&write))
                put_claim(&write, held->key, helper->self);
        } else if (claim.host != helper->self) {
            *APPEND(lost.claims, lost.count) = held->claim;
            remove_held(helper, held);
        }
    }
    tell_claims(helper, CLUSTER_LOST, &lost);
    free_stale_claims(&write, may_write, &is_reconciled);
    if (write.transaction.writes) {
        if_in_session(&write);
        put_last_write(&write);
        commit(&write);
    }
    return is_reconciled;
}

void claims_adopt(struct helper *helper)
{
    struct claim_list got = {0};
    for (uint32_t i = 0; i < helper->definition.slot_count; i++) {
        const struct slot *slot = &helper->definition.slots[i];
        if (!is_own(helper, helper->view.claims[i]) || find_held(helper, slot->key))
            continue;
        struct cluster_claim *claim = APPEND(got.claims, got.count);
        claim->revision = helper->view.claims[i].revision;
        claim->number = slot->number;
        claim->last_lease = helper->view.claims[i].last_lease;
        snprintf(claim->value, sizeof(claim->value), "%s", slot->value);
        /* The daemon will never hear of it, and it would be stranded until the next one starts. */
        add_held(helper, claim)->is_given_up = helper->is_ending;
    }
    tell_claims(helper, CLUSTER_GOT, &got);
}

static struct situation describe(struct helper *helper)
{
    const struct view *view = &helper->view;
    const struct definition *definition = &helper->definition;
    struct plan_input input = {.slots = ZEROES(struct plan_slot, definition->slot_count),
                               .slot_count = definition->slot_count,
                               .hosts = ZEROES(struct plan_host, view->host_count),
                               .host_count = view->host_count,
                               .first_slot = helper->first_slot};
    bool *is_given_up = ZEROES(bool, definition->slot_count);
    for (uint32_t i = 0; i < definition->slot_count; i++) {
        const struct slot *slot = &definition->slots[i];
        input.slots[i] = (struct plan_slot){
            view->claims[i].host, slot->is_drained || definition->head.is_destroyed, slot->hash};
        const struct held *held =
            view->claims[i].host == helper->self ? find_held(helper, slot->key) : NULL;
        input.has_repeats |= *slot->value && slot->number;
        is_given_up[i] = held && held->is_given_up;
    }
    for (uint32_t i = 0; i < view->host_count; i++)
        input.hosts[i] = (struct plan_host){view->hosts[i].alive_revision, &view->hosts[i].demand};
    return (struct situation){.input = input,
                              .self = helper->self,
                              .is_given_up = is_given_up,
                              .is_stalled = helper->is_ending || daemon_is_stalled(helper),
                              .now_ns = helper->now_ns,
                              .wake_ns = helper->wake_ns};
}

static void give(struct write *write, struct held *held, uint32_t to)
{
    held->tried = view_claim(&write->helper->view, &write->helper->mirror, held->key).revision;
    put_claim(write, held->key, to);
}

/* False if some must wait for the next write. */
static bool add_transfers(struct write *write, const struct decision *decision)
{
    struct helper *helper = write->helper;
    uint32_t last_receiver = helper->self;
    for (uint32_t i = 0; i < decision->transfer_count; i++) {
        if (!has_room(write))
            return false;
        struct transfer transfer = decision->transfers[i];
        const char *key = helper->definition.slots[transfer.slot].key;
        if (transfer.to != NO_HOST && transfer.to != helper->self && transfer.to != last_receiver) {
            if_unchanged(write, host_key("demand", helper->view.hosts[transfer.to].id).text);
            last_receiver = transfer.to;
        }
        struct held *held = find_held(helper, key);
        if (held)
            give(write, held, transfer.to);
        else
            put_claim(write, key, transfer.to);
    }
    return true;
}

/* What was given up and has no part in the plan is drained, or no longer in the pool. */
static void free_the_rest(struct write *write, const struct decision *decision)
{
    struct helper *helper = write->helper;
    SB_AUTO_FREE bool *is_planned = ZEROES(bool, helper->held_count);
    for (uint32_t i = 0; i < decision->transfer_count; i++) {
        const struct held *held =
            find_held(helper, helper->definition.slots[decision->transfers[i].slot].key);
        if (held)
            is_planned[held - helper->held] = true;
    }
    for (uint32_t i = 0; i < helper->held_count && has_room(write); i++)
        if (helper->held[i].is_given_up && !is_planned[i])
            give(write, &helper->held[i], NO_HOST);
}

static void take_offers(struct write *write, bool is_stalled)
{
    struct helper *helper = write->helper;
    for (uint32_t i = 0; i < helper->definition.slot_count && has_room(write); i++)
        if (helper->view.claims[i].host == helper->self && helper->view.claims[i].is_offer)
            put_claim(write, helper->definition.slots[i].key, is_stalled ? NO_HOST : helper->self);
}

static bool has_work(const struct helper *helper, const struct decision *decision)
{
    bool has_given_up = false;
    for (uint32_t i = 0; i < helper->held_count; i++)
        has_given_up |= helper->held[i].is_given_up;
    return has_given_up || decision->transfer_count || decision->must_publish ||
           own_host(helper)->offer_revision;
}

static void carry_out(struct helper *helper, const struct decision *decision)
{
    struct write write = {.helper = helper};
    if_in_session(&write);
    if_unchanged(&write, "definition");
    if (decision->is_backup)
        if_unchanged(&write, "last_write");
    take_offers(&write, decision->demand.is_stalled);
    if (add_transfers(&write, decision))
        free_the_rest(&write, decision);
    if (write.transaction.writes)
        put_last_write(&write);
    if (!demands_are_same(&decision->demand, &own_host(helper)->demand)) {
        struct key_name key = host_key("demand", helper->start.host_id);
        if_unchanged(&write, key.text);
        put_on_lease(&write, key.text, demand_text(&decision->demand, &helper->definition));
    }
    commit(&write);
}

void claims_move(struct helper *helper)
{
    struct situation situation = describe(helper);
    struct decision decision = sharing_decide(&helper->sharing, &situation);
    helper->wake_ns = situation.wake_ns;
    /* What a stopped daemon is given stays there, so it must have spoken just now. */
    if (has_work(helper, &decision) && can_write(helper) &&
        (situation.is_stalled || daemon_is_awake(helper)))
        carry_out(helper, &decision);
    tell_order(helper, &decision.order);
    decision_free(&decision);
    free(situation.input.slots);
    free(situation.input.hosts);
    free((void *)situation.is_given_up);
}

void claims_stay(struct helper *helper)
{
    tell_order(helper, &(struct order){0});
    struct claim_list got = {0};
    for (uint32_t i = 0; !helper->is_ending && i < helper->held_count; i++) {
        struct held *held = &helper->held[i];
        if (held->is_given_up && held->was_ordered && !held->tried) {
            held->is_given_up = false;
            *APPEND(got.claims, got.count) = held->claim;
        }
    }
    tell_claims(helper, CLUSTER_GOT, &got);
}
