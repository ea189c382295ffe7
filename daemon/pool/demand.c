#include "daemon/pool/demand.h"

#include <string.h>
#include <sys/param.h>

#include "common/cleanup.h"
#include "daemon/kind/value.h"
#include "shm/users.h"
#include "shm/wait_list.h"

#define REFUSED_NS SB_SECOND /* for how long a borrower that would not wait is expected back */
#define FAILING_NS (2 * SB_SECOND) /* for how long a host that cannot make slots asks for none */
#define PASSED_OVER_NS (100 * SB_MS)
/* For a waiter to take a slot that has come, and leave the line. */
#define LEAVING_NS (200 * SB_MS)
#define MOST_PICKERS 64 /* whose picks are read, so that members cannot cause much work */

/* They stand for the tickets of those who are in no line. */
#define REFUSED_WAITER 1
#define TRIAL_WAITER 2
#define TURNS_SHIFT 44 /* of where they go in a ticket */

struct reading {
    struct demand *demand;
    const struct sb_bag *bag;
    const struct capacity *capacity;
    const struct claims *claims;
    bool has_shared_names; /* a value means the same slot on every host */
    uint32_t cap;
    uint32_t user_limit;
    uint32_t *held_by_user; /* and then counted as waiting; NULL without a cap */
    uint32_t free;
    uint32_t pickers;
    uint32_t oldest;
};

static uint64_t age_id(struct sb_word word)
{
    return word.generation * 2 + word.is_out;
}

static void read_slots(struct reading *reading, int64_t now)
{
    for (uint32_t i = 0; i < reading->claims->count; i++) {
        struct claim *claim = &reading->claims->list[i];
        if (claim->index == SB_NONE)
            continue;
        struct sb_word word = sb_read_word(reading->bag, claim->index);
        age_observe(&claim->age, age_id(word), now);
        reading->demand->numbers.held += word.is_out && !claim->is_drained;
        reading->free += word.state == SB_FREE;
        if (word.has_holder && reading->cap)
            reading->held_by_user[sb_user_of(reading->bag, word.owner, reading->user_limit)]++;
    }
}

static void add_picks(struct sb_pick *to, struct sb_pick_view pick)
{
    for (uint32_t i = 0; i < pick.count; i++)
        sb_pick_add(to, atomic_load(&pick.keys[i]));
}

static uint32_t count_accepted(const struct reading *reading, struct sb_pick_view pick)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < reading->claims->count; i++) {
        const struct claim *claim = &reading->claims->list[i];
        count += claim->index != SB_NONE && !claim->is_drained &&
                 sb_pick_accepts(pick, sb_slot_key(reading->bag, claim->index));
    }
    return count;
}

/* More slots would not help a waiter that max_per_user holds back. */
static bool fits_cap(struct reading *reading, uint32_t cell, uint32_t need)
{
    if (!reading->cap)
        return true;
    uint32_t user =
        sb_user_of(reading->bag, sb_cell_member(reading->bag, cell), reading->user_limit);
    bool fits = reading->held_by_user[user] + need <= reading->cap;
    reading->held_by_user[user] += fits ? need : 0;
    return fits;
}

/* One that waits for an operator must not keep the host's other waiters from their turn. */
static bool can_be_met(const struct reading *reading, uint32_t need, struct sb_pick_view pick)
{
    const struct capacity *capacity = reading->capacity;
    /* Only the host that made a token knows which slot its drain is about. */
    uint32_t drained =
        reading->has_shared_names || need == 1 ? capacity->drained : capacity->record->drains.count;
    if (need + MAX(drained, need > 1 ? reading->claims->silent : 0) > reading->claims->limit)
        return false;
    if (!pick.count || !capacity->drained || !reading->has_shared_names ||
        reading->pickers >= MOST_PICKERS)
        return true;
    uint32_t found = 0;
    for (uint32_t index = 0; index < capacity_size(capacity) && found < need; index++)
        found += sb_pick_accepts(pick, sb_slot_key(reading->bag, index)) &&
                 !capacity_is_drained(capacity, index);
    return found == need;
}

static void read_waiter(struct reading *reading, uint32_t cell)
{
    struct demand *demand = reading->demand;
    const struct sb_bag *bag = reading->bag;
    enum sb_signal state = sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal)); /* (W) */
    uint32_t need = sb_cell_need(bag, cell);
    struct sb_pick_view pick = sb_cell_pick(bag, cell);
    if (state == SB_IDLE || state > SB_WOKEN || !need || need > reading->claims->limit)
        return;
    bool is_counted = can_be_met(reading, need, pick) && fits_cap(reading, cell, need);
    bool reads_picks = pick.count && reading->pickers++ < MOST_PICKERS;
    if (!is_counted)
        return;
    if (reading->oldest == SB_NONE ||
        sb_cell_ticket(bag, cell) < sb_cell_ticket(bag, reading->oldest))
        reading->oldest = cell;
    if (!pick.count || !reading->has_shared_names) {
        demand->numbers.waiting += need;
        demand->wants_any |= need <= reading->claims->serving;
        return;
    }
    demand->numbers.picking += need;
    if (!reads_picks)
        return;
    add_picks(&demand->all_picks, pick);
    if (need <= count_accepted(reading, pick))
        add_picks(&demand->wanted_picks, pick);
}

/* Other hosts wait for the oldest waiter to be served, and no recheck of theirs can reach it. */
static void stall_if_stopped(struct demand *demand, const struct sb_bag *bag, uint32_t cell,
                             int64_t now)
{
    uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
    if (age_observe(&demand->woken, (uint64_t)cell << 32 | signal, now) &&
        sb_signal_state(signal) == SB_WOKEN && now - demand->woken.since_ns > SB_RECHECK_NS &&
        sb_cell_stall(bag, cell, signal))
        sb_scan_for_waiters(bag, NULL);
}

/*
 * A waiter takes its slots before it leaves the line, and counted twice it would bring the host one
 * too many. The holder may be another thread of its process, so this holds only for a moment.
 */
static uint32_t count_just_taken(const struct reading *reading, int64_t now)
{
    struct demand *demand = reading->demand;
    age_observe(&demand->oldest, demand->numbers.waiter, now);
    uint32_t member = sb_cell_member(reading->bag, reading->oldest);
    uint32_t count = 0;
    for (uint32_t i = 0; now - demand->got_ns < LEAVING_NS && i < reading->claims->count; i++) {
        const struct claim *claim = &reading->claims->list[i];
        if (claim->index == SB_NONE || claim->is_drained ||
            claim->age.since_ns <= demand->oldest.since_ns)
            continue;
        struct sb_word word = sb_read_word(reading->bag, claim->index);
        count += claim->age.id == age_id(word) && word.has_holder && word.owner == member;
    }
    return sb_min(count, sb_min(demand->numbers.need, demand->numbers.held));
}

static void read_oldest(const struct reading *reading, int64_t now)
{
    struct demand *demand = reading->demand;
    demand->numbers.need =
        sb_min(sb_cell_need(reading->bag, reading->oldest), reading->claims->limit);
    demand->numbers.waiter = sb_cell_ticket(reading->bag, reading->oldest);
    demand->numbers.is_nested = !(demand->numbers.waiter & SB_ORDINARY_TICKET);
    if (reading->has_shared_names)
        add_picks(&demand->oldest_picks, sb_cell_pick(reading->bag, reading->oldest));
    demand->numbers.held -= count_just_taken(reading, now);
    stall_if_stopped(demand, reading->bag, reading->oldest, now);
}

/* A lifecycle has a use for the number too, and clears it when it has read it. */
static void read_refused(const struct reading *reading, bool has_lifecycle, int64_t now)
{
    struct demand *demand = reading->demand;
    _Atomic uint32_t *unmet = &sb_header(reading->bag)->unmet_demand;
    uint32_t refused = has_lifecycle ? atomic_load(unmet) : atomic_exchange(unmet, 0);
    if (refused) {
        demand->refused = sb_min(refused, reading->claims->limit);
        demand->refused_ns = now;
    }
    /* Free slots that are shares of one value may not do for it. */
    bool is_met = reading->free >= demand->refused &&
                  (demand->refused == 1 || !atomic_load(&sb_sharing(reading->bag)->has_shares));
    if (demand->refused && is_met && !demand->numbers.need)
        demand->turns++;
    /* Most often it has become a waiter by now, as a job does. */
    if (demand->numbers.need || is_met || now - demand->refused_ns > REFUSED_NS)
        demand->refused = 0;
    if (!demand->refused)
        return;
    demand->numbers.waiting = demand->refused;
    /* One with picks asks for the whole pool, which is no reason to gather that. */
    demand->numbers.need = demand->refused < reading->claims->limit ? demand->refused : 1;
    demand->numbers.waiter = REFUSED_WAITER;
}

/*
 * Other hosts wait while the oldest waiter keeps its place in the cluster. If this host has the
 * slots for it and goes on lending them to others, as with fair=users or to those who do not wait,
 * then it has had its turn, and is reported as a new waiter.
 */
static void read_turn(const struct reading *reading, const struct lifecycle *lifecycle, int64_t now)
{
    struct demand *demand = reading->demand;
    struct sb_pick_view pick = sb_pick_view(&demand->oldest_picks);
    uint32_t working = 0;
    int64_t lent_ns = 0;
    for (uint32_t i = 0; demand->numbers.need && i < reading->claims->count; i++) {
        const struct claim *claim = &reading->claims->list[i];
        if (claim->index == SB_NONE || claim->is_drained ||
            (pick.count && !sb_pick_accepts(pick, sb_slot_key(reading->bag, claim->index))))
            continue;
        bool has_failed = lifecycle && reading->has_shared_names &&
                          claim->index < lifecycle->policy.count &&
                          lifecycle->policy.slots[claim->index].failed;
        demand->numbers.failed += has_failed;
        working += !has_failed;
        if (sb_read_word(reading->bag, claim->index).has_holder)
            lent_ns = MAX(lent_ns, claim->age.since_ns);
    }
    /* A waiter for several gathers once it can, so it is not passed over for long. */
    bool is_met = working >= demand->numbers.need &&
                  (demand->numbers.need == 1 || reading->oldest == SB_NONE);
    if (age_observe(&demand->met, is_met ? demand->numbers.waiter : 0, now) && is_met &&
        lent_ns > demand->met.since_ns + PASSED_OVER_NS) {
        demand->turns++;
        demand->met.since_ns = now;
    }
    if (demand->numbers.need)
        demand->numbers.waiter ^= (uint64_t)demand->turns << TURNS_SHIFT;
}

/* A client's password is tried in a slot, and it may be what ends the host's failures. */
static void read_trials(const struct reading *reading, const struct pool *pool)
{
    struct demand *demand = reading->demand;
    if (!pool->capacity.lifecycle || !pool->capacity.lifecycle->trials.count || pool->record.paused)
        return;
    demand->wants_any = true;
    demand->numbers.waiting = demand->numbers.need = 1;
    demand->numbers.waiter = TRIAL_WAITER;
}

static bool could_lend_more(struct demand *demand, const struct pool *pool, int64_t now)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    /* Of slots that are given, one may be broken while the rest work. */
    if (lifecycle && !lifecycle->policy.rules.is_fixed && policy_is_failing(&lifecycle->policy))
        demand->failing_ns = now;
    return !pool->record.paused && (!demand->failing_ns || now - demand->failing_ns > FAILING_NS);
}

/* A job that has just ended must not keep another host from destroying the pool. */
static uint32_t count_members(const struct members *all)
{
    uint32_t count = 0;
    for (const struct member *member = member_next(all, 0); member;
         member = member_next(all, member->index + 1))
        count += !member_has_left(member);
    return count;
}

void demand_read(struct demand *demand, struct pool *pool, int64_t now)
{
    const struct sb_bag *bag = pool_bag(pool);
    bool is_made = sb_kind_traits(pool->settings.kind)->is_made;
    struct reading reading = {.demand = demand,
                              .bag = bag,
                              .capacity = &pool->capacity,
                              .claims = pool->capacity.claims,
                              .has_shared_names = !is_made,
                              .user_limit = sb_user_limit(bag),
                              .oldest = SB_NONE};
    uint32_t cap = (uint32_t)pool->settings.number[SB_SET_MAX_PER_USER];
    SB_AUTO_FREE uint32_t *held_by_user = cap ? calloc(reading.user_limit, sizeof(cap)) : NULL;
    reading.held_by_user = held_by_user;
    reading.cap = held_by_user ? cap : 0;
    demand->numbers = (struct cluster_demand){.members = count_members(&pool->members)};
    demand->oldest_picks.count = demand->all_picks.count = demand->wanted_picks.count = 0;
    demand->wants_any = false;
    read_slots(&reading, now);
    read_trials(&reading, pool);
    if (!could_lend_more(demand, pool, now))
        return;
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);)
        read_waiter(&reading, walk.cell);
    if (reading.oldest != SB_NONE)
        read_oldest(&reading, now);
    read_refused(&reading, pool->capacity.lifecycle, now);
    read_turn(&reading, pool->capacity.lifecycle, now);
    /* A lifecycle that is given a token which turns out broken needs another. */
    if (pool->capacity.lifecycle && !is_made && demand->numbers.waiting)
        demand->numbers.held += lifecycle_count_failed(pool->capacity.lifecycle);
    /* The helper cannot tell that the claim on a made token which is drained serves nobody. */
    uint32_t kept =
        sb_kind_traits(pool->settings.kind)->has_values && is_made ? pool->capacity.drained : 0;
    demand->numbers.held += kept;
    if (demand->numbers.need)
        demand->numbers.need = sb_min(demand->numbers.need + kept, reading.claims->limit);
    if (is_made && pool->members.count)
        demand->numbers.spare = (uint32_t)pool->settings.number[SB_SET_MIN_IDLE];
}

bool demand_wants(const struct demand *demand, const struct sb_bag *bag, uint32_t index)
{
    return demand->wants_any ||
           (demand->wanted_picks.count && index != SB_NONE &&
            sb_pick_accepts(sb_pick_view(&demand->wanted_picks), sb_slot_key(bag, index)));
}

static uint64_t add_to_sum(uint64_t sum, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        sum = (sum ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
    return sum;
}

static uint64_t sum_of(const struct demand *demand)
{
    uint64_t sum = add_to_sum(1, &demand->numbers, sizeof(demand->numbers));
    return add_to_sum(sum, demand->all_picks.keys, demand->all_picks.count * sizeof(uint64_t)) | 1;
}

/* Gives how many of the picks are values of the pool. */
static uint32_t name_picks(struct pool *pool, const struct sb_pick *picks,
                           struct cluster_claim named[])
{
    struct sb_pick found = {0};
    for (uint32_t index = 0; found.count < picks->count && index < capacity_size(&pool->capacity);
         index++) {
        uint64_t key = sb_slot_key(&pool->segment.bag, index);
        uint32_t before = found.count;
        if (sb_pick_accepts(sb_pick_view(picks), key) && sb_pick_add(&found, key) &&
            found.count > before) {
            named[before] = (struct cluster_claim){.number = index};
            value_read(&pool->segment, index, named[before].value);
        }
    }
    return found.count;
}

void demand_send(struct demand *demand, struct pool *pool, struct cluster_link *link)
{
    static struct cluster_claim picks[2 * SB_MAX_PICKS];
    uint64_t sum = sum_of(demand);
    if (sum == demand->sent_sum)
        return;
    demand->sent_sum = sum;
    struct cluster_demand numbers = demand->numbers;
    numbers.pick_count = name_picks(pool, &demand->oldest_picks, picks);
    numbers.all_pick_count = name_picks(pool, &demand->all_picks, picks + numbers.pick_count);
    struct iovec parts[] = {
        {&numbers, sizeof(numbers)},
        {picks, (numbers.pick_count + numbers.all_pick_count) * sizeof(*picks)}};
    cluster_link_send(link, CLUSTER_DEMAND, parts, SB_LENGTH(parts));
}
