#include "daemon/pool/member_user.h"

#include "shm/users.h"

/* That of another member with the same uid, or else the lowest that no member has. */
static uint32_t choose_number(const struct member *member, const struct sb_bag *bag)
{
    uint32_t limit = sb_user_limit(bag);
    bool is_taken[SB_MAX_MEMBERS + 1] = {true};
    for (const struct member *other = member_next(member->all, 0); other;
         other = member_next(member->all, other->index + 1)) {
        uint32_t number = other == member ? 0 : sb_user_of(bag, other->index, limit);
        if (number && other->entry.uid == member->entry.uid)
            return number;
        is_taken[number] = true;
    }
    uint32_t vacant = 1;
    while (is_taken[vacant])
        vacant++;
    return vacant;
}

int member_publish_user(const struct member *member, struct sb_error *error)
{
    const struct sb_bag *bag = &member->all->segment->bag;
    if (sb_user_assign(bag, member->index, choose_number(member, bag)))
        return 0;
    return sb_fail(error, -ENOSPC, "pool '%s': its file system has no room for another user",
                   member->all->pool_name);
}
