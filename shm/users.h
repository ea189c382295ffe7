/*
 * Users, as the wait list knows them. The daemon gives each member the number of its user, from the
 * credentials that the kernel reported. What a user holds is counted afresh from the slots' words
 * each time, since a death would leave a counter wrong.
 */
#ifndef SB_SHM_USERS_H
#define SB_SHM_USERS_H

#include "shm/bag.h"

/* 0 if there is no limit. */
static inline uint32_t sb_max_per_user(const struct sb_bag *bag)
{
    return atomic_load(&bag->segment->sharing.max_per_user);
}

static inline bool sb_is_fair_to_users(const struct sb_bag *bag)
{
    return atomic_load(&bag->segment->sharing.is_fair_to_users);
}

/* Every user's number is below this. */
static inline uint32_t sb_user_limit(const struct sb_bag *bag)
{
    return sb_min(atomic_load(&bag->segment->sharing.user_high_water), SB_MAX_MEMBERS) + 1;
}

/* Relaxed: the daemon wrote it before the member learnt its index. */
static inline uint32_t sb_user_of(const struct sb_bag *bag, uint32_t member, uint32_t user_limit)
{
    uint32_t user =
        atomic_load_explicit(&bag->segment->sharing.user_of_member[member], memory_order_relaxed);
    return user < user_limit ? user : 0;
}

/* How many slots the member's user holds. It counts all that were held throughout the call. */
uint32_t sb_user_holds(const struct sb_bag *bag, uint32_t member);

/* Sends the member's user behind those who are waiting now. Only the order depends on it. */
void sb_user_note_return(const struct sb_bag *bag, uint32_t member);

/* For the daemon, before the member can borrow. False if the file system has no room. */
bool sb_user_assign(const struct sb_bag *bag, uint32_t member, uint32_t user);

#endif
