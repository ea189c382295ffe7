#include "client/lib/planned.h"

#include "client/lib/ending.h"
#include "client/lib/lease.h"
#include "common/text.h"
#include "shm/users.h"

/* For a grant that was never made into a lease. */
static void give_back(struct slotbag *pool, struct sb_grant grant)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (sb_slot_release(&handle->bag, grant.index, grant.word, grant.lease_flags) == SB_RECALLED)
        sb_notify(&handle->run_dir, &handle->join);
}

int sb_claim_by_plan(struct slotbag *pool, struct sb_scanner *scanner, int timeout_ms,
                     struct slotbag_lease leases[])
{
    struct sb_grant one;
    SB_AUTO_FREE struct sb_grant *several =
        scanner->need > 1 ? calloc(scanner->need, sizeof(one)) : NULL;
    if (scanner->need > 1 && !several)
        return sb_fail(&sb_last_error, -ENOMEM, "no memory to borrow %u slots", scanner->need);
    struct sb_grant *grants = several ? several : &one;
    uint32_t claimed = 0;
    int rc = sb_claim_planned(scanner, grants, &claimed) ? 0 : -EAGAIN;
    uint32_t tried = 0;
    for (; rc == 0 && tried < claimed; tried++)
        rc = sb_accept_grant(pool, grants[tried], timeout_ms, &leases[tried]);
    for (uint32_t i = 0; rc < 0 && i < claimed; i++) {
        if (i + 1 < tried) /* the one that failed has gone back already */
            sb_put_back(pool, sb_grant_of(&leases[i]));
        else if (i >= tried)
            give_back(pool, grants[i]);
    }
    return rc;
}

int sb_explain_refusal(struct slotbag *pool, const struct sb_scanner *scanner)
{
    const char *name = sb_handle_of(pool)->join.name;
    uint32_t most = scanner->refusal.most;
    if (scanner->refusal.cause == SB_OVER_CAP)
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s' has max_per_user=%u, so can never give one user %u slots", name,
                       most, scanner->need);
    if (!most)
        return sb_fail(
            &sb_last_error, -EINVAL,
            "pool '%s' has none of the values asked for; `slotbag show %s` says what it has", name,
            name);
    return sb_fail(&sb_last_error, -EINVAL,
                   "pool '%s' has only %u of the values asked for, so can never give %u", name,
                   most, scanner->need);
}

static bool user_has_capped_waiter(const struct sb_bag *bag, uint32_t member)
{
    uint32_t limit = sb_user_limit(bag);
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);)
        if (atomic_load(&sb_cell_at(bag, walk.cell)->was_capped) &&
            sb_user_of(bag, sb_cell_member(bag, walk.cell), limit) ==
                sb_user_of(bag, member, limit))
            return true;
    return false;
}

struct sb_error sb_describe_restriction(const struct sb_scanner *scanner)
{
    struct sb_error clause = {""};
    uint32_t cap = sb_max_per_user(scanner->bag);
    uint32_t held = cap ? sb_user_holds(scanner->bag, scanner->member) : 0;
    if (cap && held + scanner->need > cap)
        sb_fail(&clause, 0, "; this user holds %u, and max_per_user is %u", held, cap);
    else if (cap && user_has_capped_waiter(scanner->bag, scanner->member))
        sb_fail(&clause, 0,
                "; this user holds %u and has an earlier request waiting, and max_per_user is %u",
                held, cap);
    else if (scanner->pick)
        sb_fail(&clause, 0, "; too few of the values that it picks are free");
    return clause;
}

int sb_pick_from(struct slotbag *pool, const char *const values[], struct sb_pick *pick)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (sb_naming(&handle->bag) == SB_UNNAMED)
        return sb_fail(&sb_last_error, -EINVAL, "pool '%s' has %s, which have no values to pick",
                       handle->join.name, handle->traits->name);
    if (!*values)
        return sb_fail(&sb_last_error, -EINVAL, "the list of values to pick from is empty");
    pick->count = 0;
    for (; *values; values++)
        if (!sb_pick_add(pick, sb_value_key(&handle->bag, *values)))
            return sb_fail(&sb_last_error, -EINVAL, "a borrow can pick from at most %u values",
                           SB_MAX_PICKS);
    return 0;
}
