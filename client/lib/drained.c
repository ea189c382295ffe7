/* Telling a job that it waits for a drain to end, and not just for holders. */
#include "client/lib/handle.h"
#include "client/lib/internal.h"
#include "shm/bag_ops.h"
#include "shm/pick.h"

#define MOST_COMPARED 128 /* of a pool's shares; beyond that each counts as a value */

/* How many different values that the handle accepts are in service, up to n. */
static size_t count_usable(const struct sb_handle *handle, size_t n)
{
    const struct sb_bag *bag = &handle->bag;
    uint64_t keys[MOST_COMPARED];
    bool must_differ = sb_naming(bag) == SB_NAMED_BY_LIST &&
                       !sb_must_repeat_values(bag, (uint32_t)n, sb_pick_view(handle->pick));
    size_t count = 0;
    for (uint32_t index = 0; index < sb_slot_count(bag) && count < n; index++) {
        uint64_t key = sb_slot_key(bag, index);
        bool counts =
            sb_slot_is_usable(bag, index) && sb_pick_accepts(sb_pick_view(handle->pick), key);
        bool compares = must_differ && count < MOST_COMPARED;
        for (size_t i = 0; counts && compares && i < count; i++)
            counts = keys[i] != key;
        if (counts && compares)
            keys[count] = key;
        count += counts;
    }
    return count;
}

static bool accepts_any_unusable(const struct sb_handle *handle)
{
    const struct sb_bag *bag = &handle->bag;
    for (uint32_t index = 0; index < sb_slot_count(bag); index++)
        if (!sb_slot_is_usable(bag, index) &&
            sb_pick_accepts(sb_pick_view(handle->pick), sb_slot_key(bag, index)))
            return true;
    return false;
}

bool sb_pool_is_drained_for(struct slotbag *pool, size_t n, struct sb_error *drains)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    const struct sb_header *header = sb_header(&handle->bag);
    sb_bag_problem(&handle->bag, drains->text);
    if (!*drains->text || header->failing || !header->working_limit)
        return false;
    return header->nothing_works || n > header->working_limit ||
           (accepts_any_unusable(handle) && count_usable(handle, n) < n);
}
