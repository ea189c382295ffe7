#include "shm/plan.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "shm/seat.h"
#include "shm/users.h"

struct user {
    uint32_t held;
    uint32_t reserved; /* of its cap, for waiters that are not served yet */
};

struct value {
    uint64_t key;
    uint32_t holders;
    uint32_t pass; /* the last pass over the slots that counted or took it */
};

struct candidate {
    uint32_t cell;
    uint32_t need;
    uint32_t user;
    struct sb_pick_view pick;
    /* Its rank, the most significant first. */
    uint32_t held;
    uint64_t since;
    uint64_t ticket;
};

struct planner {
    struct sb_plan *plan;
    const struct sb_bag *bag;
    uint32_t cap;
    bool is_fair;
    uint32_t user_limit; /* 1 if users do not matter */
    struct user *users;
    uint32_t value_count; /* a power of two; 0 without shares */
    struct value *values;
    uint32_t pass;
    uint32_t available;
    int64_t work;
    uint64_t decided[SB_MAX_WAITERS / 64 + 1]; /* a bit a cell, and one for the newcomer */
    uint64_t gathering[SB_MAX_WAITERS / 64 + 1];
};

static bool has_bit(const uint64_t bits[], uint32_t cell)
{
    return bits[cell / 64] >> cell % 64 & 1;
}

static void set_bit(uint64_t bits[], uint32_t cell)
{
    bits[cell / 64] |= UINT64_C(1) << cell % 64;
}

void sb_plan_begin(struct sb_plan *plan, const struct sb_bag *bag, enum sb_plan_use use)
{
    memset(plan, 0, offsetof(struct sb_plan, unserved));
    plan->heap = NULL;
    plan->bag = bag;
    plan->use = use;
    plan->self = plan->opening = SB_NONE;
}

void sb_plan_end(struct sb_plan *plan)
{
    free(plan->heap);
    plan->heap = NULL;
    plan->count = 0;
}

static bool allocate(struct planner *planner, uint32_t count)
{
    struct sb_plan *plan = planner->plan;
    size_t slots_size = count * sizeof(*plan->slots);
    size_t values_size = planner->value_count * sizeof(struct value);
    size_t size = slots_size + values_size + planner->user_limit * sizeof(struct user);
    void *memory = size <= sizeof(plan->room) ? plan->room : (plan->heap = malloc(size));
    if (!memory)
        return false;
    plan->count = count;
    plan->slots = memory;
    planner->values = (struct value *)(plan->slots + count);
    planner->users = (struct user *)(planner->values + planner->value_count);
    memset(planner->values, 0, size - slots_size);
    planner->work += (int64_t)(size / sizeof(uint64_t));
    return true;
}

static bool is_over_budget(const struct planner *planner)
{
    return planner->bag->work_budget && planner->work >= *planner->bag->work_budget;
}

static uint32_t find_value(struct planner *planner, uint64_t key)
{
    uint32_t mask = planner->value_count - 1;
    uint32_t at = (uint32_t)key & mask;
    for (; planner->values[at].key && planner->values[at].key != key && !is_over_budget(planner);
         planner->work++)
        at = (at + 1) & mask;
    planner->values[at].key = key;
    return at;
}

static uint64_t read_word(const struct sb_plan *plan, uint32_t index)
{
    const struct sb_bag *bag = plan->bag;
    if (plan->use != SB_PLAN_TO_ACT)
        return sb_load_word(bag, index);
    uint64_t word = atomic_load(sb_word_at(bag, index)); /* (W) */
    for (int tries = 0; tries < SB_SEAT_READS; tries++) {
        if (sb_word_state(word) == SB_BIASED) {
            sb_seats_revoke_all(bag);
            word = sb_slot_unbias(bag, index);
        } else if (!(word & SB_WANTED) &&
                   (sb_word_has_holder(word) || sb_word_state(word) == SB_FREE)) {
            word = sb_slot_want(bag, index);
        } else {
            break;
        }
    }
    return word;
}

static void count_holder(struct planner *planner, const struct sb_planned_slot *slot, uint32_t user,
                         int change)
{
    planner->users[user].held += (uint32_t)change;
    if (planner->value_count)
        planner->values[slot->value].holders += (uint32_t)change;
}

static void read_slots(struct planner *planner)
{
    const struct sb_plan *plan = planner->plan;
    const struct sb_bag *bag = plan->bag;
    for (uint32_t index = 0; index < plan->count && !is_over_budget(planner); index++) {
        uint64_t word = read_word(plan, index);
        enum sb_state state = sb_word_state(word);
        struct sb_planned_slot *slot = &plan->slots[index];
        *slot =
            (struct sb_planned_slot){.word = word, .key = sb_slot_key(bag, index), .cell = SB_NONE};
        slot->value = planner->value_count ? find_value(planner, slot->key) : 0;
        slot->is_open = state == SB_FREE || state == SB_OFFERED || index == plan->opening ||
                        (state == SB_PARKED && plan->use == SB_PLAN_AS_IF_READY &&
                         sb_slot_is_usable(bag, index));
        planner->available += slot->is_open;
        planner->work += state == SB_BIASED ? SB_SEAT_READS : 1;
        if (!slot->is_open && sb_word_has_holder(word))
            count_holder(planner, slot, sb_user_of(bag, sb_word_owner(word), planner->user_limit),
                         1);
    }
}

static void rank(const struct planner *planner, struct candidate *candidate, uint32_t member)
{
    candidate->user = sb_user_of(planner->bag, member, planner->user_limit);
    candidate->since = candidate->ticket;
    if (!planner->is_fair || !(candidate->ticket & SB_ORDINARY_TICKET) || !candidate->user)
        return;
    uint64_t returned = atomic_load(&planner->bag->segment->last_return_of_user[candidate->user]);
    candidate->held = planner->users[candidate->user].held;
    candidate->since = MAX(candidate->ticket, returned | SB_ORDINARY_TICKET);
}

/* False unless the cell has a borrower that would claim an offer. */
static inline bool read_cell(const struct planner *planner, uint32_t cell,
                             struct candidate *candidate)
{
    const struct sb_bag *bag = planner->bag;
    enum sb_signal state = sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal)); /* (W) */
    if ((cell != planner->plan->self && (state == SB_IDLE || state > SB_WOKEN)) ||
        sb_cell_queue(bag, cell) != SB_NONE)
        return false;
    *candidate = (struct candidate){
        .cell = cell, .need = sb_cell_need(bag, cell), .ticket = sb_cell_ticket(bag, cell)};
    rank(planner, candidate, sb_cell_member(bag, cell));
    return candidate->need;
}

static bool is_capped(const struct planner *planner, const struct candidate *candidate)
{
    const struct user *user = &planner->users[candidate->user];
    return planner->cap && (uint64_t)user->held + user->reserved + candidate->need > planner->cap;
}

static void assign(struct planner *planner, struct sb_planned_slot *slot,
                   const struct candidate *candidate)
{
    slot->cell = candidate->cell;
    slot->is_served = true;
    planner->available--;
    count_holder(planner, slot, candidate->user, 1);
}

static void keep_standing_offers(struct planner *planner)
{
    const struct sb_bag *bag = planner->bag;
    for (uint32_t index = 0; index < planner->plan->count; index++) {
        struct sb_planned_slot *slot = &planner->plan->slots[index];
        uint32_t cell = sb_word_owner(slot->word);
        struct candidate owner;
        if (sb_word_state(slot->word) != SB_OFFERED || cell >= sb_cell_high_water(bag) ||
            !read_cell(planner, cell, &owner))
            continue;
        if (atomic_load(&sb_cell_at(bag, cell)->is_claiming) ||
            (owner.need == 1 && !has_bit(planner->decided, cell) && !is_capped(planner, &owner) &&
             sb_pick_accepts(sb_cell_pick(bag, cell), slot->key))) {
            assign(planner, slot, &owner);
            set_bit(planner->decided, cell);
        } else if (owner.need > 1) {
            set_bit(planner->gathering, cell);
        }
    }
}

static bool is_available(const struct sb_planned_slot *slot)
{
    return slot->is_open && slot->cell == SB_NONE;
}

/* True the first time that a pass meets this slot's value, and always if values may repeat. */
static bool is_new_value(struct planner *planner, const struct sb_planned_slot *slot,
                         const struct candidate *candidate)
{
    if (!planner->value_count ||
        sb_must_repeat_values(planner->bag, candidate->need, candidate->pick))
        return true;
    bool is_new = planner->values[slot->value].pass != planner->pass;
    planner->values[slot->value].pass = planner->pass;
    return is_new;
}

/* Whether enough of the values that it accepts work, be they held or not. */
static bool can_be_met(struct planner *planner, const struct candidate *candidate)
{
    if (sb_exceeds_working(planner->bag, candidate->need))
        return false;
    if (!candidate->pick.count && !planner->value_count)
        return candidate->need <= atomic_load(&sb_header(planner->bag)->slot_limit);
    uint32_t found = 0;
    planner->pass++;
    for (uint32_t index = 0; index < planner->plan->count && found < candidate->need; index++) {
        const struct sb_planned_slot *slot = &planner->plan->slots[index];
        found += sb_pick_accepts(candidate->pick, slot->key) &&
                 (slot->is_open || sb_slot_is_usable(planner->bag, index)) &&
                 is_new_value(planner, slot, candidate);
        planner->work++;
    }
    return found == candidate->need;
}

static bool can_use_any(struct planner *planner, const struct candidate *candidate)
{
    if (!candidate->pick.count)
        return true;
    for (uint32_t index = 0; index < planner->plan->count; index++, planner->work++)
        if (is_available(&planner->plan->slots[index]) &&
            sb_pick_accepts(candidate->pick, planner->plan->slots[index].key))
            return true;
    return false;
}

/* Picks that no token has yet may be met by making the parked ones, whatever they come to be. */
static void widen_for_unmade(struct planner *planner, struct candidate *candidate)
{
    if (planner->plan->use == SB_PLAN_AS_IF_READY && candidate->pick.count &&
        sb_naming(planner->bag) == SB_NAMED_WHEN_MADE && !can_be_met(planner, candidate))
        for (uint32_t index = 0; index < planner->plan->count; index++) {
            struct sb_planned_slot *slot = &planner->plan->slots[index];
            if (is_available(slot) && sb_word_state(slot->word) == SB_PARKED)
                slot->key = candidate->pick.keys[0];
        }
}

/* Whether the plan has anything to decide for it: slots to give, or part of the cap to keep. */
static bool is_eligible(struct planner *planner, struct candidate *candidate)
{
    bool in_line = candidate->cell != SB_NEWCOMER;
    struct sb_cell *cell = sb_cell_at(planner->bag, in_line ? candidate->cell : 0);
    if (in_line && atomic_load(&cell->is_claiming))
        return false;
    if (in_line)
        candidate->pick = sb_cell_pick(planner->bag, candidate->cell);
    if (candidate->need == 1 && !candidate->pick.count)
        return !is_capped(planner, candidate);
    widen_for_unmade(planner, candidate);
    const struct user *user = &planner->users[candidate->user];
    bool keeps_cap = in_line && planner->cap && atomic_load(&cell->was_capped);
    if (!(keeps_cap || can_use_any(planner, candidate)) || !can_be_met(planner, candidate))
        return false;
    if (!is_capped(planner, candidate))
        return true;
    if (in_line && !keeps_cap && planner->plan->use == SB_PLAN_TO_ACT)
        atomic_store(&cell->was_capped, true);
    return in_line && candidate->need <= planner->cap && user->held + user->reserved < planner->cap;
}

static bool precedes(const struct candidate *a, const struct candidate *b)
{
    return b->cell == SB_NONE     ? true
           : a->held != b->held   ? a->held < b->held
           : a->since != b->since ? a->since < b->since
                                  : a->ticket < b->ticket;
}

static bool may_pass(const struct planner *planner, const struct candidate *first,
                     const struct candidate *gatherer)
{
    return !(first->ticket & SB_ORDINARY_TICKET) || !first->user || first->user == gatherer->user ||
           (atomic_load(&planner->bag->segment->last_return_of_user[first->user]) |
            SB_ORDINARY_TICKET) < gatherer->ticket;
}

static struct candidate find_first(struct planner *planner)
{
    const struct sb_bag *bag = planner->bag;
    const struct sb_newcomer *newcomer = planner->plan->newcomer;
    struct candidate first = {.cell = SB_NONE};
    struct candidate gatherer = {.cell = SB_NONE, .ticket = UINT64_MAX};
    struct candidate next;
    for (struct list_walk walk = walk_list(bag); walk_next(&walk) && !is_over_budget(planner);
         planner->work++) {
        if (has_bit(planner->decided, walk.cell) || !read_cell(planner, walk.cell, &next))
            continue;
        bool gathers = planner->is_fair && has_bit(planner->gathering, walk.cell);
        if (!(gathers || precedes(&next, &first)) || !is_eligible(planner, &next))
            continue;
        if (precedes(&next, &first))
            first = next;
        if (gathers && next.ticket < gatherer.ticket)
            gatherer = next;
    }
    if (newcomer && !has_bit(planner->decided, SB_NEWCOMER)) {
        next = (struct candidate){.cell = SB_NEWCOMER,
                                  .need = newcomer->need,
                                  .pick = sb_pick_view(newcomer->pick),
                                  .ticket = UINT64_MAX};
        rank(planner, &next, newcomer->member);
        if (precedes(&next, &first) && is_eligible(planner, &next))
            first = next;
    }
    return gatherer.cell == SB_NONE || may_pass(planner, &first, &gatherer) ? first : gatherer;
}

/* Lower is better: the least used value, and then whatever moves the fewest offers. */
static uint64_t score(const struct planner *planner, uint32_t index,
                      const struct candidate *candidate)
{
    const struct sb_planned_slot *slot = &planner->plan->slots[index];
    const struct value *value = planner->value_count ? &planner->values[slot->value] : NULL;
    if (!is_available(slot) || !sb_pick_accepts(candidate->pick, slot->key) ||
        (value && value->pass == planner->pass))
        return UINT64_MAX;
    enum sb_state state = sb_word_state(slot->word);
    uint64_t trouble = state == SB_PARKED && index != planner->plan->opening ? 3
                       : state != SB_OFFERED                                 ? 1
                       : sb_word_owner(slot->word) == candidate->cell        ? 0
                                                                             : 2;
    uint32_t recency = 0;
    if (candidate->need == 1 && sb_rules(planner->bag) & SB_RULES_FIFO)
        recency = atomic_load(&sb_slot_at(planner->bag, index)->order) -
                  (uint32_t)atomic_load(&sb_header(planner->bag)->next_ticket);
    return (uint64_t)(value ? value->holders : 0) << 34 | trouble << 32 | recency;
}

/* Gives it the best slot and those that are as good. False if there is none. */
static bool take_best(struct planner *planner, const struct candidate *candidate, uint32_t *taken)
{
    const struct sb_plan *plan = planner->plan;
    uint64_t best = UINT64_MAX;
    uint32_t from = SB_NONE;
    for (uint32_t index = 0; index < plan->count; index++) {
        uint64_t own = score(planner, index, candidate);
        from = own < best ? index : from;
        best = MIN(own, best);
    }
    for (uint32_t index = from; index < plan->count && *taken < candidate->need; index++) {
        if (index != from && score(planner, index, candidate) != best)
            continue;
        is_new_value(planner, &plan->slots[index], candidate);
        assign(planner, &plan->slots[index], candidate);
        ++*taken;
    }
    planner->work += plan->count;
    return from != SB_NONE;
}

static void decide(struct planner *planner, const struct candidate *candidate)
{
    uint32_t taken = 0;
    set_bit(planner->decided, candidate->cell);
    planner->pass++;
    for (bool more = !is_capped(planner, candidate); more && taken < candidate->need;)
        more = take_best(planner, candidate, &taken) && !is_over_budget(planner);
    if (taken == candidate->need)
        return;
    bool in_line = candidate->cell != SB_NEWCOMER;
    if (in_line) {
        planner->users[candidate->user].reserved += candidate->need;
        set_bit(planner->plan->unserved, candidate->cell);
    }
    for (uint32_t index = 0; taken && index < planner->plan->count; index++) {
        struct sb_planned_slot *slot = &planner->plan->slots[index];
        if (slot->cell != candidate->cell)
            continue;
        count_holder(planner, slot, candidate->user, -1);
        slot->is_served = false;
        slot->cell = in_line ? slot->cell : SB_NONE;
        planner->available += !in_line;
    }
}

void sb_plan_make(struct sb_plan *plan)
{
    const struct sb_bag *bag = plan->bag;
    struct planner planner = {
        .plan = plan, .bag = bag, .cap = sb_max_per_user(bag), .is_fair = sb_is_fair_to_users(bag)};
    planner.user_limit = planner.cap || planner.is_fair ? sb_user_limit(bag) : 1;
    uint32_t count = sb_slot_count(bag);
    if (atomic_load(&sb_sharing(bag)->has_shares))
        planner.value_count = 1u << (33 - __builtin_clz(count | 1));
    sb_plan_end(plan);
    memset(plan->unserved, 0, sizeof(plan->unserved));
    if (is_over_budget(&planner) || !allocate(&planner, count))
        return;
    read_slots(&planner);
    if (!is_over_budget(&planner))
        keep_standing_offers(&planner);
    while (planner.available && !is_over_budget(&planner)) {
        struct candidate first = find_first(&planner);
        if (first.cell == SB_NONE)
            break;
        decide(&planner, &first);
    }
    if (is_over_budget(&planner))
        sb_plan_end(plan);
    if (bag->work_budget)
        *bag->work_budget -= planner.work;
}
