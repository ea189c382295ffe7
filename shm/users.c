#include "shm/users.h"

uint32_t sb_user_holds(const struct sb_bag *bag, uint32_t member)
{
    uint32_t limit = sb_user_limit(bag);
    uint32_t user = sb_user_of(bag, member, limit);
    uint32_t held = 0;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        held += word.has_holder && sb_user_of(bag, word.owner, limit) == user;
    }
    return held;
}

void sb_user_note_return(const struct sb_bag *bag, uint32_t member)
{
    uint32_t user = sb_user_of(bag, member, sb_user_limit(bag));
    if (user && sb_is_fair_to_users(bag))
        atomic_store(&bag->segment->last_return_of_user[user],
                     atomic_fetch_add(&sb_header(bag)->next_ticket, 1));
}

bool sb_user_assign(const struct sb_bag *bag, uint32_t member, uint32_t user)
{
    struct sb_segment *segment = bag->segment;
    if (user >= sb_user_limit(bag) &&
        sb_reserve_pages(segment->last_return_of_user, (user + 1) * sizeof(uint64_t)) < 0)
        return false;
    sb_raise(&segment->sharing.user_high_water, user);
    atomic_store(&segment->sharing.user_of_member[member], (uint16_t)user);
    return true;
}
