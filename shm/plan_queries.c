/* The questions that others ask of a plan (plan.h). */
#include "shm/plan.h"

bool sb_plan_serves(const struct sb_plan *plan, uint32_t cell)
{
    for (uint32_t index = 0; index < plan->count; index++)
        if (plan->slots[index].cell == cell)
            return plan->slots[index].is_served;
    return false;
}

bool sb_plan_could_serve_other(const struct sb_bag *bag, uint32_t cell)
{
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_TO_READ);
    sb_plan_make(&plan);
    for (uint32_t index = 0; index < plan.count; index++)
        if (plan.slots[index].is_served && plan.slots[index].cell != cell)
            return true;
    return false;
}

bool sb_plan_needs_no_return(const struct sb_bag *bag, const struct sb_newcomer *borrower,
                             bool is_in_line)
{
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_AS_IF_READY);
    plan.newcomer = is_in_line ? NULL : borrower;
    sb_plan_make(&plan);
    for (uint32_t index = 0; index < plan.count; index++) {
        uint32_t cell = plan.slots[index].cell;
        if (plan.slots[index].is_served &&
            (cell == SB_NEWCOMER || sb_cell_member(bag, cell) == borrower->member))
            return true;
    }
    return false;
}
