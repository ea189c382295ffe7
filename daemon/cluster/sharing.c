#include "daemon/cluster/sharing.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/memory.h"

#define BACKUP_DELAY_NS (10 * SB_MS)
#define RANK_DELAY_NS (5 * SB_MS)
#define GAP_BETWEEN_JOBS_NS (3 * SB_MS)

/* Slots that this host owes to another. */
struct duty {
    struct plan_move move;
    uint32_t count;
    bool may_use_kept; /* it is for a ticket that is older than this host's */
    bool is_backup;
};

struct duties {
    struct duty *list;
    uint32_t count;
};

struct round {
    struct sharing *sharing;
    struct situation *situation;
    const struct plan_input *input;
    uint32_t self;
    struct plan plan;
    struct decision decision;
    uint32_t *own; /* slots */
    uint32_t own_count;
};

static bool suits(const struct round *round, const struct duty *duty, uint32_t slot)
{
    return (duty->may_use_kept || !round->plan.is_kept[slot]) &&
           picks_allow(duty->move.picks, round->input->slots[slot].value);
}

static uint32_t count_suitable(const struct round *round, const struct duty *duty)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < round->own_count; i++)
        count += suits(round, duty, round->own[i]);
    return count;
}

static void add_duty(const struct round *round, struct duties *duties, struct plan_move move)
{
    for (uint32_t i = duties->count; i-- > 0 && duties->list[i].move.to == move.to;) {
        struct duty *same = &duties->list[i];
        if (same->move.picks == move.picks && same->move.when == move.when) {
            same->count++;
            same->is_backup |= move.from != round->self;
            return;
        }
    }
    int64_t own_ticket = ticket_rank(&round->decision.demand);
    *APPEND(duties->list, duties->count) =
        (struct duty){.move = move,
                      .count = 1,
                      .may_use_kept = move.ticket && move.ticket < own_ticket,
                      .is_backup = move.from != round->self};
}

static struct duties find_duties(const struct round *round, bool as_backup)
{
    struct duties duties = {0};
    int64_t spare = (int64_t)round->plan.shares[round->self] - round->decision.demand.want;
    for (uint32_t i = 0; i < round->plan.move_count; i++) {
        struct plan_move move = round->plan.moves[i];
        if (move.from == NO_HOST || move.to == round->self)
            continue;
        if (move.from != round->self) {
            if (!as_backup || (move.reason == FOR_SHARE && spare-- <= 0))
                continue;
            move.when = move.reason == FOR_TICKET ? CLUSTER_BUSY : CLUSTER_UNUSED;
        }
        add_duty(round, &duties, move);
    }
    uint32_t count = 0;
    for (uint32_t i = 0; i < duties.count; i++) {
        struct duty duty = duties.list[i];
        uint32_t suitable = count_suitable(round, &duty);
        duty.count = MIN(duty.count, suitable);
        if (duty.count)
            duties.list[count++] = duty;
    }
    duties.count = count;
    return duties;
}

/* Those that are likeliest to have an idle slot go first. */
static uint32_t rank_as_backup(const struct round *round)
{
    const struct plan_host *hosts = round->input->hosts;
    const uint32_t *shares = round->plan.shares;
    int64_t own_spare = (int64_t)shares[round->self] - hosts[round->self].demand->want;
    uint32_t rank = 0;
    for (uint32_t host = 0; host < round->input->host_count; host++) {
        int64_t spare = (int64_t)shares[host] - hosts[host].demand->want;
        rank += shares[host] && (spare > own_spare || (spare == own_spare && host < round->self));
    }
    return rank;
}

static bool is_time_for_backup(const struct round *round, const struct duties *duties)
{
    struct sharing *sharing = round->sharing;
    struct situation *situation = round->situation;
    uint64_t awaited = 0;
    for (uint32_t i = 0; i < duties->count && !awaited; i++) {
        uint32_t to = duties->list[i].move.to;
        if (!duties->list[i].is_backup)
            continue;
        awaited = (uint64_t)round->input->hosts[to].demand->ticket << 32 ^ (uint64_t)(to + 1) << 20;
        for (uint32_t slot = 0; slot < round->input->slot_count; slot++)
            awaited += round->input->slots[slot].owner == to;
    }
    if (awaited != sharing->awaited)
        sharing->awaited_since_ns = situation->now_ns;
    sharing->awaited = awaited;
    return awaited && is_due(sharing->awaited_since_ns + BACKUP_DELAY_NS +
                                 rank_as_backup(round) * RANK_DELAY_NS,
                             situation->now_ns, &situation->wake_ns);
}

static void add_transfer(struct round *round, uint32_t slot, uint32_t to)
{
    struct decision *decision = &round->decision;
    *APPEND(decision->transfers, decision->transfer_count) = (struct transfer){slot, to};
}

static uint32_t find_receiver(struct round *round, const struct duties *duties, uint32_t slot)
{
    for (uint32_t i = 0; i < duties->count; i++) {
        struct duty *duty = &duties->list[i];
        if (duty->count && picks_allow(duty->move.picks, round->input->slots[slot].value)) {
            duty->count--;
            round->decision.is_backup |= duty->is_backup;
            return duty->move.to;
        }
    }
    return NO_HOST;
}

/* Gives how many slots were given up. One that nobody is owed is kept if it is wanted here. */
static uint32_t pass_on(struct round *round, const struct duties *duties)
{
    uint32_t claims = own_claims(round->situation, &(struct picks){0});
    uint32_t count = 0;
    for (uint32_t i = 0; i < round->own_count; i++) {
        uint32_t slot = round->own[i];
        if (!round->situation->is_given_up[slot])
            continue;
        uint32_t to = find_receiver(round, duties, slot);
        if (to == NO_HOST && claims++ < round->decision.demand.want)
            to = round->self;
        add_transfer(round, slot, to);
        count++;
    }
    return count;
}

static void take_free_slots(struct round *round)
{
    const struct plan_input *input = round->input;
    const struct cluster_demand *report = &round->sharing->asking.report;
    SB_AUTO_FREE bool *is_planned = ZEROES(bool, input->slot_count);
    for (uint32_t i = 0; i < round->plan.move_count; i++) {
        const struct plan_move *move = &round->plan.moves[i];
        is_planned[move->slot] = true;
        if (move->from == NO_HOST && move->to == round->self)
            add_transfer(round, move->slot, round->self);
    }
    if (!report->spare || round->decision.demand.is_stalled)
        return;
    int64_t more =
        (int64_t)report->held + report->waiting + report->spare - round->plan.shares[round->self];
    for (uint32_t i = 0; i < input->slot_count && more > 0; i++) {
        uint32_t slot = (i + input->first_slot) % input->slot_count;
        if (input->slots[slot].owner == NO_HOST && !input->slots[slot].is_drained &&
            !is_planned[slot]) {
            add_transfer(round, slot, round->self);
            more--;
        }
    }
}

static bool is_in_turn(const struct round *round, const struct demand *published)
{
    struct sharing *sharing = round->sharing;
    struct situation *situation = round->situation;
    if (published->ticket && published->ticket != sharing->served_ticket &&
        published->ticket != round->decision.demand.ticket) {
        sharing->served_ticket = published->ticket;
        sharing->turn_end_ns = situation->now_ns + TURN_NS;
        sharing->is_turn_contended = false;
        for (uint32_t host = 0; host < round->input->host_count; host++)
            sharing->is_turn_contended |=
                host != round->self && round->input->hosts[host].demand->ticket;
    }
    return !round->decision.demand.ticket &&
           !is_due(sharing->turn_end_ns, situation->now_ns, &situation->wake_ns);
}

static void add_part(struct order *order, struct order_part part)
{
    for (uint32_t i = 0; i < order->part_count; i++) {
        if (order->parts[i].when == part.when &&
            picks_are_same(&order->parts[i].picks, &part.picks)) {
            order->parts[i].count += part.count;
            picks_free(&part.picks);
            return;
        }
    }
    if (order->part_count < CLUSTER_MAX_YIELD_PARTS) {
        order->parts[order->part_count++] = part;
        return;
    }
    /* Or values that are held for hours could fill the order, and keep the others out of it. */
    struct order_part *last = &order->parts[order->part_count - 1];
    last->when = MAX(last->when, part.when);
    if (!part.picks.count)
        picks_free(&last->picks);
    for (uint32_t i = 0; last->picks.count && i < part.picks.count; i++)
        picks_add(&last->picks, part.picks.values[i]);
    picks_free(&part.picks);
}

static bool needs_different_values(const struct round *round)
{
    const struct demand *demand = &round->decision.demand;
    return plan_values_must_differ(round->input, demand->need, &demand->picks);
}

static void make_order(struct round *round, const struct duties *duties, bool in_turn)
{
    struct order *order = &round->decision.order;
    bool waits_for_next_job = in_turn && round->sharing->is_turn_contended;
    order->unused_ns =
        waits_for_next_job ? GAP_BETWEEN_JOBS_NS : asking_window_ns(&round->sharing->asking);
    uint32_t not_kept = count_suitable(round, &(struct duty){.move.picks = &(struct picks){0}});
    bool keeps_values = needs_different_values(round);
    for (uint32_t i = 0; i < duties->count; i++) {
        const struct duty *duty = &duties->list[i];
        struct order_part part = {.when = duty->move.when, .count = duty->count};
        if (waits_for_next_job && part.when == CLUSTER_UNUSED)
            continue;
        if (in_turn)
            part.when = waits_for_next_job ? CLUSTER_UNUSED : MIN(part.when, CLUSTER_IDLE);
        if (!duty->may_use_kept && not_kept < round->own_count)
            part.count = MIN(part.count, not_kept);
        /* An order names values, so two at once could be all that this host has of one. */
        if (!duty->may_use_kept && keeps_values)
            part.count = MIN(part.count, 1);
        if (!part.count)
            continue;
        /* Only a ticket's slots are sure to be owed, so a part that may never be met takes none. */
        if (not_kept < round->own_count && !duty->move.picks->count)
            not_kept -= MIN(part.count, not_kept);
        bool is_limited =
            duty->move.picks->count || round->decision.demand.picks.count || keeps_values;
        for (uint32_t j = 0; is_limited && j < round->own_count; j++)
            if (suits(round, duty, round->own[j]))
                picks_add(&part.picks, round->input->slots[round->own[j]].value);
        add_part(order, part);
    }
}

/* A host that is about to take what its waiter needs has no use for a ticket. */
static void drop_needless_ticket(struct round *round)
{
    struct demand *demand = &round->decision.demand;
    if (demand->ticket != NEW_TICKET || needs_different_values(round))
        return;
    uint32_t claims = own_claims(round->situation, &demand->picks);
    for (uint32_t i = 0; i < round->decision.transfer_count; i++) {
        const struct transfer *transfer = &round->decision.transfers[i];
        claims += transfer->to == round->self &&
                  picks_allow(&demand->picks, round->input->slots[transfer->slot].value);
    }
    if (claims < demand->need + demand->extra)
        return;
    demand->ticket = 0;
    demand->waiter = demand->need = demand->extra = 0;
    demand->is_nested = false;
    picks_free(&demand->picks);
}

struct decision sharing_decide(struct sharing *sharing, struct situation *situation)
{
    const struct plan_input *input = &situation->input;
    struct round round = {.sharing = sharing,
                          .situation = situation,
                          .input = input,
                          .self = situation->self,
                          .decision.demand = asking_demand(&sharing->asking, situation)};
    for (uint32_t i = 0; i < input->slot_count; i++)
        if (input->slots[i].owner == round.self && !input->slots[i].is_drained)
            *APPEND(round.own, round.own_count) = i;

    struct plan_host *self = &input->hosts[round.self];
    const struct demand *published = self->demand;
    self->demand = &round.decision.demand;
    round.plan = plan_make(input);
    struct duties duties = find_duties(&round, true);
    if (!is_time_for_backup(&round, &duties)) {
        free(duties.list);
        duties = find_duties(&round, false);
    }
    bool in_turn = is_in_turn(&round, published);
    if (!pass_on(&round, &duties))
        make_order(&round, &duties, in_turn);
    take_free_slots(&round);
    self->demand = published;

    round.decision.must_publish = asking_must_publish(
        &sharing->asking, situation, &round.decision.demand, round.plan.shares[round.self]);
    drop_needless_ticket(&round);
    free(duties.list);
    free(round.own);
    plan_free(&round.plan);
    return round.decision;
}

void decision_free(struct decision *decision)
{
    free(decision->transfers);
    demand_free(&decision->demand);
    order_free(&decision->order);
}

bool orders_are_same(const struct order *first, const struct order *second)
{
    bool are_same = first->part_count == second->part_count &&
                    (!first->part_count || first->unused_ns == second->unused_ns);
    for (uint32_t i = 0; are_same && i < first->part_count; i++)
        are_same = first->parts[i].when == second->parts[i].when &&
                   first->parts[i].count == second->parts[i].count &&
                   picks_are_same(&first->parts[i].picks, &second->parts[i].picks);
    return are_same;
}

void order_free(struct order *order)
{
    for (uint32_t i = 0; i < order->part_count; i++)
        picks_free(&order->parts[i].picks);
    *order = (struct order){0};
}
