#include "shm/offer.h"

#include "shm/change_word.h"
#include "shm/hint.h"
#include "shm/waker.h"

/* A round is repeated only if a word changed, and whoever changed it replans too. */
#define ROUNDS 256

static bool is_offered(const struct sb_planned_slot *slot)
{
    return slot->cell < SB_MAX_WAITERS;
}

static uint64_t planned_word(const struct sb_planned_slot *slot)
{
    return SB_WANTED | (is_offered(slot) ? sb_word_moved(slot->word, SB_OFFERED, slot->cell)
                                         : sb_word_moved(slot->word, SB_FREE, 0));
}

static bool carry_out(const struct sb_bag *bag, uint32_t index, struct sb_planned_slot slot,
                      uint64_t lease_flags, uint32_t self)
{
    if (is_offered(&slot))
        sb_raise(&sb_header(bag)->slot_high_water, index + 1);
    if (!sb_change_word(bag, index, slot.word, planned_word(&slot) | lease_flags))
        return false;
    if (bag->work_budget && is_offered(&slot))
        *bag->work_budget -= SB_WORK_PER_WAKE;
    if (!is_offered(&slot))
        sb_hint_set(bag, index);
    else if (slot.cell != self)
        sb_cell_wake(bag, slot.cell);
    return true;
}

/* True if there was nothing to change. */
static bool carry_out_all(const struct sb_plan *plan, struct sb_waker *waker)
{
    bool agrees = true;
    for (uint32_t index = 0; index < plan->count; index++) {
        const struct sb_planned_slot *slot = &plan->slots[index];
        if (!slot->is_open || slot->cell == SB_NEWCOMER ||
            planned_word(slot) == (slot->word | SB_WANTED))
            continue;
        agrees = false;
        sb_waker_announce(plan->bag, waker);
        if (!carry_out(plan->bag, index, *slot, 0, plan->self))
            break;
    }
    return agrees;
}

static void apply_plan(struct sb_plan *plan, struct sb_waker *waker)
{
    for (int rounds = 0; rounds < ROUNDS; rounds++) {
        sb_plan_make(plan);
        if (carry_out_all(plan, waker))
            return;
    }
    sb_plan_end(plan); /* so that nobody claims by it */
}

void sb_apply_plan(struct sb_plan *plan)
{
    struct sb_waker waker = sb_waker_begin(plan->bag);
    apply_plan(plan, &waker);
    sb_waker_end(plan->bag, waker);
}

void sb_replan(const struct sb_bag *bag)
{
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_TO_ACT);
    sb_apply_plan(&plan);
}

/* The slot goes straight to its waiter. Freed first, it could be taken by one who never plans. */
bool sb_replan_with(const struct sb_bag *bag, uint32_t index, uint64_t seen, uint64_t lease_flags)
{
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_TO_ACT);
    struct sb_waker waker = sb_waker_begin(bag);
    struct sb_planned_slot slot = {.word = seen, .cell = SB_NONE};
    if (sb_cells_any(bag)) {
        plan.opening = index;
        sb_plan_make(&plan);
        slot.cell = index < plan.count ? plan.slots[index].cell : SB_NONE;
        plan.opening = SB_NONE;
        sb_waker_announce(bag, &waker);
    }
    bool changed = carry_out(bag, index, slot, lease_flags, SB_NONE);
    if (changed && sb_cells_any(bag)) /* (W) */
        apply_plan(&plan, &waker);
    sb_waker_end(bag, waker);
    return changed;
}
