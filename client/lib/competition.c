#include "client/lib/competition.h"

#include <limits.h>

#include "client/lib/handle.h"
#include "shm/cell.h"
#include "shm/users.h"

struct holdings {
    int of_member[SB_MAX_MEMBERS];
    int of_user[SB_MAX_MEMBERS + 1];
    bool some_are_free;
    uint32_t gathering_cell; /* one for which slots are set aside, or SB_NONE */
};

static uint32_t user_of(const struct sb_bag *bag, uint32_t member)
{
    return sb_user_of(bag, member, SB_MAX_MEMBERS + 1);
}

/* SB_NONE unless the cell is that of a borrower who would take an offer. */
static uint32_t waiting_member(const struct sb_bag *bag, uint32_t cell)
{
    struct sb_cell_owner who;
    return sb_cell_is_responsive(bag, cell) && sb_cell_read_owner(bag, cell, &who) ? who.member
                                                                                   : SB_NONE;
}

static void count_holdings(const struct sb_bag *bag, struct holdings *holdings)
{
    *holdings = (struct holdings){.gathering_cell = SB_NONE};
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        struct sb_word word = sb_read_word(bag, index);
        holdings->some_are_free |= word.state == SB_FREE;
        uint32_t member = word.has_holder ? word.owner : SB_NONE;
        if (word.state == SB_OFFERED && sb_cell_is_responsive(bag, word.owner)) {
            /* A request for several can use none of them until it has all. */
            if (sb_cell_is_multi_slot(bag, word.owner))
                holdings->gathering_cell = word.owner;
            else
                member = waiting_member(bag, word.owner);
        }
        if (member < SB_MAX_MEMBERS) {
            holdings->of_member[member]++;
            holdings->of_user[user_of(bag, member)]++;
        }
    }
}

/* A job keeps the slots that it started with, and any other holder at least one. */
static uint32_t kept_until_end(const struct sb_bag *bag, const struct holdings *holdings,
                               uint32_t member)
{
    uint32_t held = (uint32_t)holdings->of_member[member];
    if (held <= 1 || !(bag->segment->member_flags[member] & SB_MEMBER_HAS_NOTE))
        return held > 0;
    const struct sb_job_note *note = &bag->segment->job_notes[member];
    return note->stage == SB_JOB_HOLDS ? sb_min(note->first_slots, held) : held;
}

/* Whether a request for several must wait for some holder to end, whatever `self` gave up. */
static bool needs_a_holder_to_end(const struct sb_bag *bag, const struct holdings *holdings,
                                  uint32_t self, uint32_t fixed_slots, uint32_t cell)
{
    uint32_t waiter = waiting_member(bag, cell);
    if (waiter == SB_NONE || !sb_cell_is_multi_slot(bag, cell))
        return false;
    uint64_t of_pool = sb_cell_need(bag, cell);
    uint64_t of_user = of_pool;
    for (uint32_t member = 0; member < SB_MAX_MEMBERS; member++) {
        uint32_t kept = member == self ? fixed_slots : kept_until_end(bag, holdings, member);
        of_pool += kept;
        of_user += kept && user_of(bag, member) == user_of(bag, waiter) ? kept : 0;
    }
    uint32_t working = sb_header(bag)->working_limit;
    uint32_t cap = sb_max_per_user(bag);
    return of_pool > (working ? working : sb_header(bag)->slot_limit) || (cap && of_user > cap);
}

/* Whether a slot that `self` gave up would bring this waiter nearer to being served. */
static bool would_gain(const struct sb_bag *bag, const struct holdings *holdings, uint32_t self,
                       uint32_t other, uint32_t need)
{
    uint32_t cap = sb_max_per_user(bag);
    if (cap && (uint32_t)holdings->of_user[user_of(bag, other)] + need > cap)
        return user_of(bag, other) == user_of(bag, self);
    return !holdings->some_are_free; /* else it cannot use those, or is about to take one */
}

struct sb_competition sb_competition(struct slotbag *pool, uint32_t fixed_slots)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_competition found = {.lead = INT_MIN};
    struct holdings holdings;
    bool has_counted = false;
    uint32_t cells = sb_cells_any(bag) ? sb_cell_high_water(bag) : 0;
    for (uint32_t cell = 0; cell < cells; cell++) {
        uint32_t other = waiting_member(bag, cell);
        if (other == SB_NONE || other == pool->member)
            continue;
        if (!has_counted) {
            count_holdings(bag, &holdings);
            /* Whoever could pass that request would have had those slots already. */
            if (needs_a_holder_to_end(bag, &holdings, pool->member, fixed_slots,
                                      holdings.gathering_cell))
                return (struct sb_competition){.returns_would_idle = true};
        }
        has_counted = true;
        if (!would_gain(bag, &holdings, pool->member, other, sb_cell_need(bag, cell)))
            continue;
        if (needs_a_holder_to_end(bag, &holdings, pool->member, fixed_slots, cell)) {
            found.returns_would_idle = !found.exists;
            continue;
        }
        uint32_t our_user = user_of(bag, pool->member);
        uint32_t other_user = user_of(bag, other);
        int lead = sb_is_fair_to_users(bag) && our_user != other_user
                       ? holdings.of_user[our_user] - holdings.of_user[other_user]
                       : holdings.of_member[pool->member] - holdings.of_member[other];
        found =
            (struct sb_competition){.exists = true, .lead = lead > found.lead ? lead : found.lead};
    }
    return found;
}

bool sb_lease_is_recalled(struct slotbag *pool, const struct slotbag_lease *lease)
{
    return sb_read_word(&sb_handle_of(pool)->bag, lease->index).is_recalled;
}

void sb_set_has_spare(struct slotbag *pool, bool has_spare)
{
    struct sb_segment *segment = sb_handle_of(pool)->bag.segment;
    if (has_spare != !!(segment->member_flags[pool->member] & SB_MEMBER_HAS_SPARE))
        atomic_fetch_xor(&segment->member_flags[pool->member], SB_MEMBER_HAS_SPARE);
}

bool sb_pool_has_spare(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    for (uint32_t index = 0, count = sb_slot_high_water(bag); index < count; index++) {
        struct sb_word word = sb_read_word(bag, index);
        if (word.has_holder &&
            bag->segment->member_flags[word.owner % SB_MAX_MEMBERS] & SB_MEMBER_HAS_SPARE)
            return true;
    }
    return false;
}
