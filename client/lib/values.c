/* Borrowing particular values, and what `slotbag run` asks about values and users. */
#include "client/lib/acquire.h"
#include "client/lib/planned.h"
#include "shm/users.h"

int sb_borrow_values(struct slotbag *pool, const char *const values[], size_t n, int timeout_ms,
                     struct slotbag_lease leases[], const struct sb_interrupt *interrupt)
{
    if (!pool || !values || !leases)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_borrow_values: an argument is NULL");
    struct sb_pick pick;
    int rc = sb_check_borrow(pool, n, timeout_ms);
    if (rc < 0 || (rc = sb_pick_from(pool, values, &pick)) < 0)
        return rc;
    struct sb_scanner scanner = sb_scanner_for(pool, (uint32_t)n, SB_NONE);
    scanner.pick = &pick;
    return sb_acquire_as(pool, scanner, timeout_ms, leases, interrupt);
}

SB_EXPORT int slotbag_borrow_values(struct slotbag *pool, const char *const values[], size_t n,
                                    int timeout_ms, struct slotbag_lease leases[])
{
    return sb_borrow_values(pool, values, n, timeout_ms, leases, NULL);
}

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

bool sb_pool_is_fair_to_users(struct slotbag *pool)
{
    return sb_is_fair_to_users(&sb_handle_of(pool)->bag);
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
