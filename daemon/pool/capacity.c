#include "daemon/pool/capacity.h"

#include <search.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "common/values.h"
#include "daemon/kind/value.h"
#include "daemon/pool/circulate.h"
#include "daemon/pool/queue_settings.h"
#include "daemon/pool/rules.h"
#include "daemon/pool/sharing.h"
#include "shm/bag_ops.h"
#include "shm/cell.h"
#include "shm/deadline.h"
#include "shm/slot.h"
#include "shm/spare.h"

#define MATCH_TRIES 4

static void publish_settings(const struct capacity *capacity, const struct sb_bag *bag)
{
    struct sb_header *header = sb_header(bag);
    struct rules rules = rules_of(capacity->settings);
    atomic_store(&header->patience_ns, rules.patience_ns);
    atomic_store(&header->paused, capacity->record->paused);
    atomic_store(&header->max_uses, rules.max_uses);
    atomic_store(&header->max_waiters, rules.max_waiters);
    queue_settings_publish(capacity->settings, bag);
    sharing_publish(capacity->settings, capacity->segment, rules.flags);
    /* A dispatch that read the old rules may drop WANTED once more; the next sets it again. */
    for (uint32_t index = 0; rules.flags & SB_RULES_SLOW && index < sb_slot_count(bag); index++)
        sb_slot_want(bag, index);
    sb_bag_grow(bag, capacity_size(capacity));
    /* Pairs with sb_scan(): a borrow of more than this must hear that it cannot be met. */
    if (atomic_exchange(&header->slot_limit, capacity_limit(capacity)) > capacity_limit(capacity))
        sb_cells_wake_multi_slot(bag);
}

/* How many slots each value should still get. */
struct share {
    uint32_t unmatched;
    bool is_exceeded; /* the value has more holders than slots */
    char value[];
};

struct shares {
    struct hsearch_data table;
    struct share **list; /* in the order of the setting */
    uint32_t count;
};

static void shares_free(struct shares *shares)
{
    hdestroy_r(&shares->table);
    for (uint32_t i = 0; i < shares->count; i++)
        free(shares->list[i]);
    free(shares->list);
}

static struct share *find_share(struct shares *shares, char *value)
{
    ENTRY *found = NULL;
    return hsearch_r((ENTRY){.key = value}, FIND, &found, &shares->table) ? found->data : NULL;
}

static struct share *share_at(const struct capacity *capacity, struct shares *shares,
                              uint32_t index)
{
    char value[SB_VALUE_SIZE];
    value_read(capacity->segment, index, value);
    return find_share(shares, value);
}

static bool count_shares(const struct capacity *capacity, struct shares *shares)
{
    shares->list = calloc(capacity_limit(capacity), sizeof(struct share *));
    if (!shares->list || !hcreate_r(2 * (size_t)capacity_limit(capacity), &shares->table))
        return false;
    struct sb_values values = {.rest = capacity->settings->text[SB_SET_VALUES]};
    struct sb_error ignored;
    while (sb_values_next(&values, &ignored) == 1) {
        struct share *share = find_share(shares, values.value);
        if (!share) {
            size_t size = strlen(values.value) + 1;
            share = calloc(1, sizeof(*share) + size);
            if (!share)
                return false;
            shares->list[shares->count++] = share;
            memcpy(share->value, values.value, size);
            ENTRY *entered = NULL;
            hsearch_r((ENTRY){share->value, share}, ENTER, &entered, &shares->table);
        }
        share->unmatched++;
    }
    return true;
}

static void match_slots(struct capacity *capacity, struct shares *shares, uint8_t plan[],
                        uint8_t which)
{
    for (uint32_t index = 0; index < capacity_size(capacity); index++) {
        struct share *share = plan[index] == which ? share_at(capacity, shares, index) : NULL;
        if (share && share->unmatched) {
            share->unmatched--;
            plan[index] |= IN_SERVICE;
        } else if (share && which == WAS_HELD) {
            share->is_exceeded = true;
        }
    }
}

/* Whichever holder of such a value returns first, its slot must not be lent again. */
static void withdraw_exceeded(struct capacity *capacity, struct shares *shares, uint8_t plan[])
{
    for (uint32_t index = 0; index < capacity_size(capacity); index++) {
        const struct share *share =
            plan[index] & WAS_HELD ? share_at(capacity, shares, index) : NULL;
        if (share && share->is_exceeded)
            plan[index] = WAS_HELD;
    }
}

/* False if a slot that is to go was taken meanwhile, for it should have been matched first. */
static bool withdraw(const struct sb_bag *bag, const uint8_t plan[], uint32_t count)
{
    bool as_planned = true;
    for (uint32_t index = 0; index < count; index++) {
        if (plan[index] & IN_SERVICE)
            continue;
        sb_slot_recall(bag, index);
        as_planned &= plan[index] & WAS_HELD || !sb_read_word(bag, index).is_out;
    }
    return as_planned;
}

/* A value with no slot yet gets one as soon as a withdrawn slot is back. */
static void assign_new_values(struct capacity *capacity, struct shares *shares, uint8_t plan[])
{
    uint32_t next = 0;
    for (uint32_t index = 0; index < capacity_size(capacity); index++) {
        while (next < shares->count && !shares->list[next]->unmatched)
            next++;
        if (next == shares->count)
            return;
        if (plan[index] & IN_SERVICE ||
            (capacity->lifecycle && !lifecycle_is_vacant(capacity->lifecycle, index)) ||
            !sb_slot_mark_fresh(&capacity->segment->bag, index))
            continue;
        value_write(capacity->segment, index, shares->list[next]->value);
        shares->list[next]->unmatched--;
        plan[index] = IN_SERVICE;
    }
}

/* Held slots are matched first, so that a value's holders count against its shares. */
static bool plan_by_value(struct capacity *capacity, const struct sb_bag *bag, uint8_t plan[])
{
    uint32_t count = capacity_size(capacity);
    for (int tries = 0; tries < MATCH_TRIES; tries++) {
        __attribute__((cleanup(shares_free))) struct shares shares = {0};
        if (!count_shares(capacity, &shares))
            return false;
        for (uint32_t index = 0; index < count; index++)
            plan[index] = sb_read_word(bag, index).is_out ? WAS_HELD : 0;
        match_slots(capacity, &shares, plan, WAS_HELD);
        match_slots(capacity, &shares, plan, 0);
        withdraw_exceeded(capacity, &shares, plan);
        if (withdraw(bag, plan, count)) {
            assign_new_values(capacity, &shares, plan);
            return true;
        }
    }
    return false;
}

/* Gives back the memory of those that `may_go`, with one call for each run of them. */
static void free_buffers(const struct capacity *capacity, uint32_t first, uint32_t end,
                         bool (*may_go)(const struct capacity *capacity, uint32_t index))
{
    for (uint32_t index = first; index < end; index++) {
        if (may_go(capacity, index))
            continue;
        segment_punch(capacity->segment, first, index - first);
        first = index + 1;
    }
    segment_punch(capacity->segment, first, end - first);
}

static bool unreserve_if_parked(const struct capacity *capacity, uint32_t index)
{
    const struct sb_bag *bag = &capacity->segment->bag;
    if (!sb_slot_mark_fresh(bag, index))
        return false;
    sb_pages_set(bag, index, SB_PAGES_UNRESERVED);
    return true;
}

static bool is_vacant(const struct capacity *capacity, uint32_t index)
{
    return lifecycle_is_vacant(capacity->lifecycle, index);
}

/* Marks the slots that are in service, and recalls the rest. False if it must be tried again. */
static bool plan_service(struct capacity *capacity, const struct sb_bag *bag, uint8_t plan[])
{
    const struct sb_kind_traits *kind = sb_kind_traits(capacity->settings->kind);
    if (kind->is_listed)
        return plan_by_value(capacity, bag, plan);
    memset(plan, IN_SERVICE, capacity_limit(capacity));
    withdraw(bag, plan, capacity_size(capacity));
    if (kind->has_buffers && !capacity->is_reserving && !capacity->lifecycle)
        free_buffers(capacity, capacity_limit(capacity), capacity_size(capacity),
                     unreserve_if_parked);
    return true;
}

bool capacity_value_at(const struct capacity *capacity, uint32_t index, char value[SB_VALUE_SIZE])
{
    const struct sb_kind_traits *kind = sb_kind_traits(capacity->settings->kind);
    if (!kind->has_values)
        return snprintf(value, SB_VALUE_SIZE, "%u", index) > 0;
    value_read(capacity->segment, index, value);
    return kind->is_listed ||
           (capacity->lifecycle && lifecycle_is_made(capacity->lifecycle, index));
}

bool capacity_is_drained(const struct capacity *capacity, uint32_t index)
{
    const struct drains *drains = &capacity->record->drains;
    char value[SB_VALUE_SIZE];
    return drains->count && capacity_value_at(capacity, index, value) && drains_find(drains, value);
}

static void plan_drains(struct capacity *capacity, const struct sb_bag *bag, uint8_t plan[])
{
    capacity->drained = 0;
    for (uint32_t index = 0; index < capacity_size(capacity); index++) {
        if (!(plan[index] & IN_SERVICE) || !capacity_is_drained(capacity, index))
            continue;
        plan[index] = DRAINED;
        capacity->drained++;
        sb_slot_recall(bag, index);
    }
}

struct sb_error capacity_describe_drains(const struct capacity *capacity)
{
    const struct drains *drains = &capacity->record->drains;
    struct sb_error words = {""};
    for (uint32_t i = 0; capacity->drained && i < drains->count; i++) {
        const struct drain *drain = &drains->list[i];
        sb_fail(&words, 0, "%s%s%s is drained%s%s%s", words.text, i ? ", " : "", drain->value,
                *drain->reason ? " (" : "", drain->reason, *drain->reason ? ")" : "");
    }
    struct sb_error shown;
    sb_printable(shown.text, SB_PROBLEM_SIZE, words.text);
    return shown;
}

static bool is_in_cluster(const struct capacity *capacity)
{
    return capacity->settings->text[SB_SET_CLUSTER];
}

struct unclaimed {
    uint32_t count;  /* that are not drained */
    bool any_is_out; /* or could not be parked */
};

static struct unclaimed plan_claims(struct capacity *capacity, const struct sb_bag *bag,
                                    uint8_t plan[])
{
    struct unclaimed unclaimed = {0};
    if (!is_in_cluster(capacity))
        return unclaimed;
    if (capacity->claims)
        claims_mark_slots(capacity->claims, bag, capacity->lifecycle, plan,
                          capacity_size(capacity));
    bool has_expired = sb_has_expired(bag);
    uint32_t serving = 0;
    for (uint32_t index = 0; index < capacity_size(capacity); index++) {
        bool is_claimed = plan[index] & CLAIMED && !has_expired;
        plan[index] &= (uint8_t)~CLAIMED;
        serving += is_claimed && plan[index] & IN_SERVICE;
        if (is_claimed || !(plan[index] & (IN_SERVICE | DRAINED)))
            continue;
        unclaimed.count += !!(plan[index] & IN_SERVICE);
        plan[index] = UNCLAIMED;
        sb_slot_recall(bag, index);
        unclaimed.any_is_out |= sb_read_word(bag, index).state != SB_PARKED;
    }
    if (capacity->claims)
        capacity->claims->serving = serving;
    return unclaimed;
}

static void note_missing_claims(const struct capacity *capacity)
{
    struct lifecycle *lifecycle = capacity->lifecycle;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++)
        lifecycle->marks[index].lacks_claim = is_in_cluster(capacity);
    for (uint32_t i = 0; capacity->claims && i < capacity->claims->count; i++)
        if (capacity->claims->list[i].index < lifecycle->policy.count)
            lifecycle->marks[capacity->claims->list[i].index].lacks_claim = false;
}

/* Why some slots are out of service, or "". */
static struct sb_error describe_shortage(const struct capacity *capacity, uint32_t unclaimed)
{
    struct sb_error words = capacity_describe_drains(capacity);
    const char *shortage = capacity->claims ? capacity->claims->shortage.text : "";
    if (unclaimed)
        sb_fail(&words, 0, "%s%s%s", words.text, *words.text ? "; " : "",
                *shortage ? shortage : "this host cannot lend all of the cluster's slots now");
    struct sb_error shown;
    sb_printable(shown.text, SB_PROBLEM_SIZE, words.text);
    return shown;
}

static bool wants_notice(const struct capacity *capacity, uint32_t unclaimed)
{
    return unclaimed && !(capacity->claims && capacity->claims->is_sampled);
}

/* In a pool with a lifecycle, that does this, since its failures count too. */
static void publish_shortage(const struct capacity *capacity, const struct sb_bag *bag,
                             uint32_t unclaimed)
{
    uint32_t working = capacity_limit(capacity) - capacity->drained - unclaimed;
    sb_bag_set_problem(bag, describe_shortage(capacity, unclaimed).text, false);
    sb_bag_set_working_limit(bag, !capacity->drained && !unclaimed ? 0 : working ? working : 1);
    atomic_store(&sb_header(bag)->nothing_works, !working);
    /* (W) with ask_for_more(): the line is read after this, by the claims' timer. */
    atomic_store(&sb_header(bag)->on_demand, wants_notice(capacity, unclaimed));
}

static uint32_t count_lendable(const struct capacity *capacity, uint32_t withdrawn_held)
{
    uint32_t limit = capacity_limit(capacity) - sb_min(capacity_limit(capacity), capacity->drained);
    return capacity->record->paused ? 0 : limit - sb_min(limit, withdrawn_held);
}

/* What circulate() works on in a plain pool. */
struct words {
    const struct sb_bag *bag;
    const uint8_t *plan; /* NULL if every slot is in service */
};

static bool in_service(const struct words *words, uint32_t index)
{
    return !words->plan || words->plan[index] & IN_SERVICE;
}

static bool is_circulating(void *context, uint32_t index)
{
    const struct words *words = context;
    return in_service(words, index) && sb_read_word(words->bag, index).state != SB_PARKED;
}

static bool park(void *context, uint32_t index, bool recall)
{
    const struct words *words = context;
    return recall ? sb_slot_recall(words->bag, index) : sb_slot_park(words->bag, index);
}

static bool unpark(void *context, uint32_t index)
{
    const struct words *words = context;
    if (!in_service(words, index) || is_circulating(context, index))
        return false;
    sb_slot_unpark(words->bag, index);
    return true;
}

static const struct circulate_ops word_ops = {is_circulating, park, unpark};

/* Counts afterwards, since a recalled slot may come back at any time. True if the count is right.
 */
static bool circulate_plain(struct words words, uint32_t size, uint32_t lendable)
{
    bool fits = circulate(&word_ops, &words, size, lendable);
    uint32_t circulating = 0;
    for (uint32_t index = 0; index < size; index++) {
        if (fits && in_service(&words, index) && sb_read_word(words.bag, index).is_recalled)
            sb_slot_unrecall(words.bag, index);
        circulating += is_circulating(&words, index);
    }
    return fits && circulating == lendable;
}

void capacity_fill(struct capacity *capacity)
{
    const struct sb_bag *bag = segment_bag(capacity->segment);
    publish_settings(capacity, bag);
    struct sb_values values = {.rest = capacity->settings->text[SB_SET_VALUES]};
    struct sb_error ignored;
    uint32_t limit = capacity_limit(capacity);
    for (uint32_t index = 0; index < limit && sb_values_next(&values, &ignored) == 1; index++)
        value_write(capacity->segment, index, values.value);
    capacity->drained = 0;
    if (!capacity->lifecycle && !capacity->record->drains.count && !is_in_cluster(capacity))
        circulate(&word_ops, &(struct words){bag, NULL}, limit, count_lendable(capacity, 0));
}

void capacity_update(struct capacity *capacity)
{
    const struct sb_bag *bag = segment_bag(capacity->segment);
    uint32_t size = capacity_size(capacity);
    publish_settings(capacity, bag);
    capacity->is_adjusting = true; /* if this fails, it is tried again */
    SB_AUTO_FREE uint8_t *plan = calloc(size, 1);
    if (!plan || !plan_service(capacity, bag, plan))
        return;
    plan_drains(capacity, bag, plan);
    struct unclaimed unclaimed = plan_claims(capacity, bag, plan);
    if (capacity->claims) {
        atomic_store(&sb_header(bag)->may_get_claims,
                     unclaimed.count && capacity->claims->can_move);
        timer_start(&capacity->claims->timer, 0);
    }

    uint32_t withdrawn_held = 0;
    for (uint32_t index = 0; index < size; index++)
        withdrawn_held +=
            !(plan[index] & (IN_SERVICE | DRAINED | UNCLAIMED)) && sb_read_word(bag, index).is_out;
    uint32_t lendable = count_lendable(capacity, withdrawn_held);
    if (is_in_cluster(capacity))
        lendable = sb_min(lendable, capacity->claims ? capacity->claims->serving : 0);
    capacity->lendable = lendable;
    if (!capacity->lifecycle) {
        for (uint32_t index = 0; index < size; index++)
            sharing_mark_slot(bag, index, plan[index] & IN_SERVICE);
        publish_shortage(capacity, bag, unclaimed.count);
        if (withdrawn_held)
            sharing_swap_in_wanted(bag);
        bool done = circulate_plain((struct words){bag, plan}, size, lendable);
        capacity->is_adjusting = withdrawn_held || unclaimed.any_is_out || !done;
        return;
    }
    struct policy *policy = &capacity->lifecycle->policy;
    const struct sb_kind_traits *kind = sb_kind_traits(capacity->settings->kind);
    /* While a drained token exists no other slot can be made with its value, so it is kept. */
    bool makes_values = kind->is_made && kind->has_values;
    uint32_t serving = capacity->drained + unclaimed.count;
    for (uint32_t index = 0; index < policy->count; index++) {
        policy->slots[index].in_service = plan[index] & IN_SERVICE;
        policy->slots[index].is_kept = plan[index] & DRAINED && makes_values;
        serving += policy->slots[index].in_service;
    }
    policy->lendable = lendable;
    capacity->lifecycle->drains = describe_shortage(capacity, unclaimed.count);
    capacity->lifecycle->lacks_claims = wants_notice(capacity, unclaimed.count);
    note_missing_claims(capacity);
    lifecycle_run(capacity->lifecycle);
    capacity->is_adjusting = withdrawn_held || unclaimed.any_is_out ||
                             serving != capacity_limit(capacity) ||
                             (makes_values && capacity->record->drains.count);
}

void capacity_free_evicted(const struct capacity *capacity)
{
    if (capacity->lifecycle)
        free_buffers(capacity, 0, capacity_limit(capacity), is_vacant);
}

void capacity_notify(struct capacity *capacity)
{
    if (capacity->claims) {
        capacity->claims->notices++;
        timer_start(&capacity->claims->timer, 0);
    } else if (capacity->lifecycle) {
        timer_start(&capacity->timer, 0);
    } else if (capacity->is_adjusting) {
        capacity_update(capacity);
    }
}

bool capacity_has_lost_slots(const struct capacity *capacity, uint32_t parked)
{
    return !capacity->is_adjusting && !capacity->lifecycle && !is_in_cluster(capacity) &&
           parked > capacity_size(capacity) - count_lendable(capacity, 0);
}
