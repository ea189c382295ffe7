#include "daemon/cluster/demand.h"

#include <string.h>

#include "daemon/cluster/memory.h"

/* Of the first value that is not less. */
static uint32_t position_of(const struct picks *picks, uint64_t value)
{
    uint32_t low = 0;
    for (uint32_t high = picks->count; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (picks->values[middle] < value)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool picks_have(const struct picks *picks, uint64_t value)
{
    uint32_t at = position_of(picks, value);
    return at < picks->count && picks->values[at] == value;
}

bool picks_allow(const struct picks *picks, uint64_t value)
{
    return !picks->count || picks_have(picks, value);
}

void picks_add(struct picks *picks, uint64_t value)
{
    if (picks_have(picks, value))
        return;
    uint32_t at = position_of(picks, value);
    *INSERT(picks->values, picks->count, at) = value;
}

void picks_remove(struct picks *picks, uint64_t value)
{
    if (!picks_have(picks, value))
        return;
    uint32_t at = position_of(picks, value);
    memmove(&picks->values[at], &picks->values[at + 1], (--picks->count - at) * sizeof(value));
}

bool picks_are_same(const struct picks *first, const struct picks *second)
{
    return first->count == second->count &&
           (!first->count ||
            !memcmp(first->values, second->values, first->count * sizeof(*first->values)));
}

struct picks picks_copy(const struct picks *picks)
{
    struct picks copy = {0};
    for (uint32_t i = 0; i < picks->count; i++)
        *APPEND(copy.values, copy.count) = picks->values[i];
    return copy;
}

void picks_free(struct picks *picks)
{
    free(picks->values);
    *picks = (struct picks){0};
}

bool demands_are_same(const struct demand *first, const struct demand *second)
{
    return first->want == second->want && first->is_stalled == second->is_stalled &&
           first->ticket == second->ticket && first->waiter == second->waiter &&
           first->need == second->need && first->extra == second->extra &&
           first->is_nested == second->is_nested && picks_are_same(&first->picks, &second->picks) &&
           first->second_ticket == second->second_ticket &&
           picks_are_same(&first->second_picks, &second->second_picks) &&
           first->picked_want == second->picked_want &&
           picks_are_same(&first->all_picks, &second->all_picks);
}

void demand_free(struct demand *demand)
{
    picks_free(&demand->picks);
    picks_free(&demand->second_picks);
    picks_free(&demand->all_picks);
    *demand = (struct demand){0};
}
