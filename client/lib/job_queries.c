/* What `slotbag run` asks about values, users and drains, to learn whether a job could start. */
#include "client/lib/handle.h"
#include "client/lib/internal.h"
#include "client/lib/planned.h"
#include "shm/bag_ops.h"
#include "shm/pick.h"
#include "shm/users.h"

#define MOST_COMPARED 128 /* of a pool's shares; beyond that each counts as a value */

bool sb_pool_has_fixed_values(struct slotbag *pool)
{
    enum sb_naming naming = sb_naming(&sb_handle_of(pool)->bag);
    return naming == SB_NAMED_BY_LIST || naming == SB_NAMED_BY_INDEX;
}

int sb_restrict_to_values(struct slotbag *pool, const char *const values[])
{
    static struct sb_pick pick;
    int rc = sb_pick_from(pool, values, &pick);
    if (rc == 0)
        sb_handle_of(pool)->pick = &pick;
    return rc;
}

uint32_t sb_pool_max_per_user(struct slotbag *pool)
{
    return sb_max_per_user(&sb_handle_of(pool)->bag);
}

uint32_t sb_pool_held_by_user(struct slotbag *pool)
{
    return sb_user_holds(&sb_handle_of(pool)->bag, pool->member);
}

static bool holds_every_share(const struct sb_bag *bag, const char *const held[], uint64_t key)
{
    int64_t left = 0;
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++)
        left += sb_slot_key(bag, index) == key;
    for (; *held; held++)
        left -= sb_value_key(bag, *held) == key;
    return left <= 0;
}

uint32_t sb_pool_values_left(struct slotbag *pool, const char *const held[])
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_pick_view pick = sb_pick_view(sb_handle_of(pool)->pick);
    uint32_t most = sb_min(sb_pick_most(bag, pick), pick.count ? pick.count : UINT32_MAX);
    struct sb_pick seen = {0};
    for (const char *const *value = held; most && *value; value++) {
        uint64_t key = sb_value_key(bag, *value);
        uint32_t before = seen.count;
        most -= sb_pick_accepts(pick, key) && sb_pick_add(&seen, key) && seen.count > before &&
                holds_every_share(bag, held, key);
    }
    return most;
}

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
