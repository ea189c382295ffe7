#include "daemon/pool/sharing.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/kind/value.h"
#include "shm/offer.h"
#include "shm/scan.h"
#include "shm/slot.h"
#include "shm/waker.h"

static enum sb_naming naming_of(const struct sb_kind_traits *kind)
{
    return kind->is_listed                              ? SB_NAMED_BY_LIST
           : kind->has_values                           ? SB_NAMED_WHEN_MADE
           : kind->has_buffers || kind->has_connections ? SB_UNNAMED
                                                        : SB_NAMED_BY_INDEX;
}

int sharing_compare_keys(const void *first, const void *second)
{
    uint64_t a = *(const uint64_t *)first;
    uint64_t b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

uint64_t *sharing_sorted_keys(const struct sb_settings *settings, uint32_t *count)
{
    uint32_t most = *count;
    uint64_t *keys = calloc(most + 1, sizeof(*keys));
    if (!keys)
        return NULL;
    struct sb_values values = {.rest = settings->text[SB_SET_VALUES]};
    for (*count = 0; *count < most && sb_values_next(&values, &(struct sb_error){""}) == 1;)
        keys[(*count)++] = sb_key_of_text(values.value);
    qsort(keys, *count, sizeof(*keys), sharing_compare_keys);
    return keys;
}

/* True if the list has changed. Without memory it is left as it is, until the next update. */
static bool publish_list(const struct sb_settings *settings, const struct sb_bag *bag)
{
    uint32_t count = sb_min((uint32_t)settings->number[SB_SET_SLOTS], bag->capacity);
    SB_AUTO_FREE uint64_t *keys = sharing_sorted_keys(settings, &count);
    if (!keys)
        return false;
    uint32_t distinct = 0;
    for (uint32_t i = 0; i < count; i++)
        if (!distinct || keys[i] != keys[distinct - 1])
            keys[distinct++] = keys[i];
    bool has_shares = distinct < count;
    bool changed = atomic_exchange(&sb_sharing(bag)->has_shares, has_shares) != has_shares;
    return sb_list_keys(bag, keys, distinct) || changed;
}

/* A segment that was converted from an older format has values, but no keys. */
static void publish_keys(const struct segment *segment)
{
    for (uint32_t index = 0; index < sb_slot_count(&segment->bag); index++) {
        char value[SB_VALUE_SIZE];
        value_read(segment, index, value);
        sb_slot_set_value(&segment->bag, index, value);
    }
}

/* Any other waiter would be passed over while it woke, and so lose its place in line. */
static void wake_refusable(const struct sb_bag *bag)
{
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);)
        if (sb_cell_is_multi_slot(bag, walk.cell) || sb_cell_pick_count(bag, walk.cell))
            sb_cell_wake(bag, walk.cell);
}

void sharing_publish(const struct sb_settings *settings, const struct segment *segment,
                     uint32_t rules)
{
    const struct sb_bag *bag = &segment->bag;
    const struct sb_kind_traits *kind = sb_kind_traits(settings->kind);
    struct sb_sharing *sharing = sb_sharing(bag);
    uint32_t cap = (uint32_t)settings->number[SB_SET_MAX_PER_USER];
    bool is_fair = settings->number[SB_SET_FAIR] == SB_FAIR_USERS;
    struct sb_waker waker = sb_waker_begin(bag);
    sb_waker_announce(bag, &waker);
    if (sb_naming(bag) != naming_of(kind) && kind->has_values)
        publish_keys(segment);
    atomic_store(&sharing->naming, (uint8_t)naming_of(kind));
    bool changed = kind->is_listed && publish_list(settings, bag);
    changed |= atomic_exchange(&sharing->max_per_user, cap) != cap;
    changed |= atomic_exchange(&sharing->is_fair_to_users, is_fair) != is_fair;
    if (cap || is_fair || atomic_load(&sharing->has_shares))
        rules |= SB_RULES_PLANNED;
    rules |= sb_rules(bag) & SB_RULES_DEADLINE_IS_NEW; /* not a setting */
    changed |= (atomic_exchange(&sb_header(bag)->rules, rules) ^ rules) & SB_RULES_PLANNED;
    /* (W): each waiter reads these in its scan, or is served or woken here. */
    if (changed && (rules & SB_RULES_PLANNED || sb_cells_any(bag))) {
        sb_scan_for_waiters(bag, NULL);
        wake_refusable(bag);
    }
    sb_waker_end(bag, waker);
}

void sharing_mark_slot(const struct sb_bag *bag, uint32_t index, bool usable)
{
    if (sb_naming(bag) == SB_UNNAMED || sb_slot_is_usable(bag, index) == usable)
        return;
    struct sb_waker waker = sb_waker_begin(bag);
    sb_waker_announce(bag, &waker);
    sb_slot_set_usable(bag, index, usable);
    if (sb_cells_any(bag) && sb_is_planned(bag)) /* (W) */
        sb_replan(bag);
    sb_waker_end(bag, waker);
}

static bool values_matter(const struct sb_bag *bag)
{
    return sb_has_pickers(bag) || atomic_load(&sb_sharing(bag)->has_shares);
}

static bool is_wanted_and_parked(const struct sb_planned_slot *slot)
{
    return slot->cell != SB_NONE && sb_word_decode(slot->word).state == SB_PARKED;
}

uint32_t sharing_demand(const struct sb_bag *bag, struct policy *policy, bool any_will_do)
{
    uint32_t demand = sb_cells_demand(bag);
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_AS_IF_READY);
    if (demand && (sb_is_planned(bag) || atomic_load(&sb_header(bag)->working_limit)))
        sb_plan_make(&plan);
    bool is_choosy = !any_will_do && values_matter(bag);
    bool has_surplus = false;
    bool must_supply = false;
    uint32_t wanted = 0;
    uint32_t idle_and_unwanted = 0;
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct sb_planned_slot *slot = index < plan.count ? &plan.slots[index] : NULL;
        struct slot_state *state = &policy->slots[index];
        state->is_unwanted = is_choosy && slot && slot->cell == SB_NONE;
        if (!slot || !slot->is_open)
            continue;
        wanted += slot->cell != SB_NONE;
        has_surplus |= slot->cell == SB_NONE;
        must_supply |= is_wanted_and_parked(slot);
        idle_and_unwanted += state->is_unwanted && state->stage != STAGE_UNMADE;
    }
    /* The policy takes every idle slot as meeting part of the demand. */
    wanted += must_supply ? idle_and_unwanted : 0;
    /* A slot that could not be made is in no plan, and demand is what has it tried again. */
    bool must_retry = policy->failures && !policy->rules.is_fixed;
    return has_surplus && !must_retry ? wanted : MAX(demand, wanted);
}

void sharing_swap_in_wanted(const struct sb_bag *bag)
{
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_AS_IF_READY);
    if (values_matter(bag))
        sb_plan_make(&plan);
    uint32_t spare = 0;
    for (uint32_t index = 0; index < plan.count; index++) {
        bool has_room = false;
        for (; is_wanted_and_parked(&plan.slots[index]) && !has_room && spare < plan.count; spare++)
            has_room = plan.slots[spare].cell == SB_NONE && sb_slot_park(bag, spare);
        if (has_room)
            sb_slot_unpark(bag, index);
    }
}
