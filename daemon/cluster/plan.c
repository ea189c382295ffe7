#include "daemon/cluster/plan.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "daemon/cluster/memory.h"

static const struct picks any_slot;

/* The slots of one host, or the free ones, that suit the request in hand and have no place yet. */
struct pile {
    uint32_t first;
    uint32_t count;
};

struct planner {
    const struct plan_input *input;
    struct plan plan;
    bool *is_placed;
    uint32_t *next; /* in its pile */
    struct pile *piles;
    struct pile free;
};

static bool can_move(const struct plan_input *input, const struct plan_slot *slot)
{
    return !slot->is_drained &&
           (slot->owner == NO_HOST || plan_takes_part(&input->hosts[slot->owner]));
}

/* The same rule as sb_must_repeat_values(), by which the host will lend them. */
bool plan_values_must_differ(const struct plan_input *input, uint32_t need,
                             const struct picks *picks)
{
    if (!input->has_repeats || need < 2)
        return false;
    SB_AUTO_PICKS struct picks values = {0};
    for (uint32_t i = 0; i < input->slot_count && values.count < need; i++)
        picks_add(&values, input->slots[i].value);
    return picks->count || values.count == need;
}

uint32_t plan_count_movable(const struct plan_input *input, const struct picks *picks)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < input->slot_count; i++)
        count += can_move(input, &input->slots[i]) && picks_allow(picks, input->slots[i].value);
    return count;
}

bool plan_can_meet(const struct plan_input *input, const struct demand *demand)
{
    if (!plan_values_must_differ(input, demand->need, &demand->picks))
        return !demand->need || plan_count_movable(input, &demand->picks) >= demand->need;
    SB_AUTO_PICKS struct picks values = {0};
    for (uint32_t i = 0; i < input->slot_count && values.count < demand->need; i++)
        if (can_move(input, &input->slots[i]) && picks_allow(&demand->picks, input->slots[i].value))
            picks_add(&values, input->slots[i].value);
    return values.count == demand->need;
}

static struct pile *pile_of(struct planner *planner, uint32_t host)
{
    return host == NO_HOST ? &planner->free : &planner->piles[host];
}

static const struct demand *demand_of(const struct planner *planner, uint32_t host)
{
    return planner->input->hosts[host].demand;
}

/* Gives how many there are in all. */
static uint32_t make_piles(struct planner *planner, const struct picks *picks)
{
    const struct plan_input *input = planner->input;
    memset(planner->piles, 0, input->host_count * sizeof(*planner->piles));
    planner->free = (struct pile){0};
    uint32_t total = 0;
    for (uint32_t i = input->slot_count; i-- > 0;) {
        uint32_t index = (i + input->first_slot) % input->slot_count;
        const struct plan_slot *slot = &input->slots[index];
        if (planner->is_placed[index] || !picks_allow(picks, slot->value))
            continue;
        struct pile *pile = pile_of(planner, slot->owner);
        planner->next[index] = pile->first;
        *pile = (struct pile){index, pile->count + 1};
        total++;
    }
    return total;
}

static uint32_t place_next(struct planner *planner, uint32_t host)
{
    struct pile *pile = pile_of(planner, host);
    uint32_t slot = pile->first;
    *pile = (struct pile){planner->next[slot], pile->count - 1};
    planner->is_placed[slot] = true;
    return slot;
}

static void add_move(struct planner *planner, struct plan_move move)
{
    move.slot = place_next(planner, move.from);
    *APPEND(planner->plan.moves, planner->plan.move_count) = move;
}

static void shift_share(uint32_t *shares, uint32_t from, uint32_t to)
{
    if (from != NO_HOST)
        shares[from]--;
    shares[to]++;
}

static int64_t surplus_of(const struct planner *planner, uint32_t host)
{
    return (int64_t)planner->plan.shares[host] - demand_of(planner, host)->want;
}

static bool is_better_giver(const struct planner *planner, uint32_t host, uint32_t than)
{
    int64_t tickets[] = {ticket_rank(demand_of(planner, host)),
                         ticket_rank(demand_of(planner, than))};
    int64_t spare[] = {MAX(surplus_of(planner, host), 0), MAX(surplus_of(planner, than), 0)};
    if (tickets[0] != tickets[1])
        return !tickets[0] || (tickets[1] && tickets[0] > tickets[1]);
    if (spare[0] != spare[1])
        return spare[0] > spare[1];
    return planner->plan.shares[host] > planner->plan.shares[than];
}

/* NO_HOST while a free slot will do. Some pile but that of `to` must have a slot. */
static uint32_t best_giver(const struct planner *planner, uint32_t to)
{
    uint32_t best = NO_HOST;
    for (uint32_t host = 0; !planner->free.count && host < planner->input->host_count; host++)
        if (host != to && planner->piles[host].count &&
            (best == NO_HOST || is_better_giver(planner, host, best)))
            best = host;
    return best;
}

struct ticket {
    int64_t rank;
    uint32_t host;
    uint32_t need;
    uint32_t extra;
    const struct picks *picks;
};

/* Keeps or fetches the next slot of the piles, which were made for `picks`. Gives its value. */
static uint64_t place_for(struct planner *planner, const struct ticket *ticket,
                          const struct picks *picks, bool is_apart)
{
    uint32_t host = ticket->host;
    uint32_t from = planner->piles[host].count ? host : best_giver(planner, host);
    uint64_t value = planner->input->slots[pile_of(planner, from)->first].value;
    if (from == host) {
        planner->plan.shares[host] -= is_apart;
        planner->plan.is_kept[place_next(planner, host)] = true;
        return value;
    }
    add_move(planner, (struct plan_move){.from = from,
                                         .to = host,
                                         .ticket = ticket->rank,
                                         .picks = picks,
                                         .reason = FOR_TICKET,
                                         .when = CLUSTER_BUSY});
    if (!is_apart)
        shift_share(planner->plan.shares, from, host);
    return value;
}

/* False if too few values are left for it. */
static bool place_different_values(struct planner *planner, const struct ticket *ticket,
                                   bool is_apart)
{
    const struct plan_input *input = planner->input;
    SB_AUTO_PICKS struct picks left = {0};
    for (uint32_t i = 0; i < input->slot_count; i++)
        if (!planner->is_placed[i] && picks_allow(ticket->picks, input->slots[i].value))
            picks_add(&left, input->slots[i].value);
    if (left.count < ticket->need)
        return false;
    struct picks *lacking = &planner->plan.lacking[ticket->host];
    for (uint32_t i = 0; i < ticket->need; i++) {
        make_piles(planner, &left);
        if (!planner->piles[ticket->host].count && !lacking->count)
            *lacking = picks_copy(&left);
        picks_remove(&left, place_for(planner, ticket, lacking, is_apart));
    }
    return true;
}

static void meet_ticket(struct planner *planner, const struct ticket *ticket)
{
    uint32_t host = ticket->host;
    uint32_t available = make_piles(planner, ticket->picks);
    if (available < ticket->need)
        return;
    uint32_t count = MIN(ticket->need + ticket->extra, available);
    /* A picked value may be held for hours, so it must not pass for the other waiters' share. */
    bool is_apart = ticket->picks->count && planner->piles[host].count < count;
    if (plan_values_must_differ(planner->input, ticket->need, ticket->picks)) {
        if (!place_different_values(planner, ticket, is_apart))
            return;
        count -= ticket->need;
        make_piles(planner, ticket->picks);
    }
    for (uint32_t i = 0; i < count; i++)
        place_for(planner, ticket, ticket->picks, is_apart);
}

static int compare_tickets(const void *first, const void *second)
{
    const struct ticket *a = first;
    const struct ticket *b = second;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static void meet_tickets(struct planner *planner)
{
    const struct plan_input *input = planner->input;
    SB_AUTO_FREE struct ticket *tickets = ZEROES(struct ticket, 2 * input->host_count);
    uint32_t count = 0;
    for (uint32_t host = 0; host < input->host_count; host++) {
        const struct demand *demand = demand_of(planner, host);
        if (!plan_takes_part(&input->hosts[host]))
            continue;
        if (demand->ticket)
            tickets[count++] = (struct ticket){ticket_rank(demand), host, demand->need,
                                               demand->extra, &demand->picks};
        if (demand->second_ticket)
            tickets[count++] =
                (struct ticket){demand->second_ticket, host, 1, 0, &demand->second_picks};
    }
    qsort(tickets, count, sizeof(*tickets), compare_tickets);
    for (uint32_t i = 0; i < count; i++)
        meet_ticket(planner, &tickets[i]);
}

static uint32_t poorest_in_want(const struct planner *planner)
{
    const uint32_t *shares = planner->plan.shares;
    uint32_t poorest = NO_HOST;
    for (uint32_t host = 0; host < planner->input->host_count; host++)
        if (plan_takes_part(&planner->input->hosts[host]) && surplus_of(planner, host) < 0 &&
            (poorest == NO_HOST || shares[host] < shares[poorest]))
            poorest = host;
    return poorest;
}

enum source {
    FREE_SLOTS,
    SPARE_SLOTS,
    WANTED_SLOTS,
};

/* `balance` is how many slots each host gains from this source. */
static uint32_t richest(const struct planner *planner, enum source source, const int64_t *balance,
                        uint32_t to)
{
    uint32_t best = NO_HOST;
    int64_t most = source == SPARE_SLOTS ? 0 : planner->plan.shares[to] + 1;
    for (uint32_t host = 0; host < planner->input->host_count; host++) {
        int64_t has =
            source == SPARE_SLOTS ? surplus_of(planner, host) : planner->plan.shares[host];
        if (has > most && planner->piles[host].count > -balance[host]) {
            best = host;
            most = has;
        }
    }
    return best;
}

/*
 * First how many each host gives or gets, and only then who gives to whom, in the hosts' order. Few
 * pairs result, and they stay as they are while some of them are carried out.
 */
static void share_out(struct planner *planner, enum source source)
{
    uint32_t host_count = planner->input->host_count;
    uint32_t *shares = planner->plan.shares;
    SB_AUTO_FREE int64_t *balance = ZEROES(int64_t, host_count);
    uint32_t count = 0;
    for (uint32_t to = 0; (to = poorest_in_want(planner)) != NO_HOST; count++) {
        uint32_t from = source == FREE_SLOTS ? NO_HOST : richest(planner, source, balance, to);
        if (source == FREE_SLOTS ? count == planner->free.count : from == NO_HOST)
            break;
        shift_share(shares, from, to);
        balance[to]++;
        if (from != NO_HOST)
            balance[from]--;
    }
    uint32_t from = source == FREE_SLOTS ? NO_HOST : 0;
    for (uint32_t to = 0; count > 0; count--) {
        while (balance[to] <= 0)
            to++;
        enum cluster_when when = CLUSTER_BUSY;
        if (from != NO_HOST) {
            while (balance[from] >= 0)
                from++;
            /* Between equals, a slot that is idle only for the moment is not worth a move. */
            if (source == SPARE_SLOTS)
                when = shares[from] - balance[from] > shares[to] - balance[to] + 1 ? CLUSTER_IDLE
                                                                                   : CLUSTER_UNUSED;
            balance[from]++;
        }
        balance[to]--;
        add_move(
            planner,
            (struct plan_move){
                .from = from, .to = to, .picks = &any_slot, .reason = FOR_SHARE, .when = when});
    }
}

static void meet_picks(struct planner *planner, uint32_t host)
{
    const struct plan_input *input = planner->input;
    const struct demand *demand = demand_of(planner, host);
    uint32_t *shares = planner->plan.shares;
    int64_t missing = demand->picked_want;
    for (uint32_t i = 0; i < input->slot_count; i++)
        missing -= input->slots[i].owner == host && !input->slots[i].is_drained &&
                   picks_allow(&demand->all_picks, input->slots[i].value);
    for (uint32_t i = 0; i < planner->plan.move_count; i++) {
        const struct plan_move *move = &planner->plan.moves[i];
        missing -= move->to == host && move->reason == FOR_TICKET &&
                   picks_allow(&demand->all_picks, input->slots[move->slot].value);
    }
    if (missing <= 0)
        return;
    uint32_t offered = make_piles(planner, &demand->all_picks);
    for (missing = MIN(missing, offered - planner->piles[host].count); missing > 0; missing--) {
        uint32_t from = best_giver(planner, host);
        bool is_owed = from == NO_HOST || shares[from] > shares[host] + 1;
        add_move(planner, (struct plan_move){.from = from,
                                             .to = host,
                                             .picks = &demand->all_picks,
                                             .reason = FOR_PICKS,
                                             .when = is_owed ? CLUSTER_BUSY : CLUSTER_UNUSED});
        if (is_owed)
            shift_share(shares, from, host);
    }
}

struct plan plan_make(const struct plan_input *input)
{
    struct planner planner = {.input = input,
                              .plan.shares = ZEROES(uint32_t, input->host_count),
                              .plan.is_kept = ZEROES(bool, input->slot_count),
                              .plan.lacking = ZEROES(struct picks, input->host_count),
                              .plan.host_count = input->host_count,
                              .is_placed = ZEROES(bool, input->slot_count),
                              .next = ZEROES(uint32_t, input->slot_count),
                              .piles = ZEROES(struct pile, input->host_count)};
    for (uint32_t i = 0; i < input->slot_count; i++) {
        uint32_t owner = input->slots[i].owner;
        planner.is_placed[i] = !can_move(input, &input->slots[i]);
        if (!planner.is_placed[i] && owner != NO_HOST)
            planner.plan.shares[owner]++;
    }
    meet_tickets(&planner);
    make_piles(&planner, &any_slot);
    for (enum source source = FREE_SLOTS; source <= WANTED_SLOTS; source++)
        share_out(&planner, source);
    for (uint32_t host = 0; host < input->host_count; host++)
        if (plan_takes_part(&input->hosts[host]) && input->hosts[host].demand->picked_want)
            meet_picks(&planner, host);
    free(planner.is_placed);
    free(planner.next);
    free(planner.piles);
    return planner.plan;
}

void plan_free(struct plan *plan)
{
    for (uint32_t host = 0; host < plan->host_count; host++)
        picks_free(&plan->lacking[host]);
    free(plan->lacking);
    free(plan->moves);
    free(plan->shares);
    free(plan->is_kept);
}
