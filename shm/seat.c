#include "shm/seat.h"

#include "shm/barrier.h"
#include "shm/hint.h"

#define FIRST_SEATS 8
#define OWNER_PAUSES 24 /* about a microsecond, in which a busy owner settles by itself */
#define WORK_BUDGET_PER_BARRIER 8192 /* it costs about as much as reading this many cells */

static uint64_t biased_word_of(const struct sb_bag *bag, uint32_t seat)
{
    return atomic_load(&sb_seat_at(bag, seat)->biased);
}

/* The slot whose word this is, or SB_NONE if that bias has ended. */
static uint32_t slot_biased_by(const struct sb_bag *bag, uint64_t biased)
{
    uint32_t index = atomic_load(&sb_seat_of(bag, biased)->slot);
    return sb_word_state(biased) == SB_BIASED && index < sb_slot_count(bag) &&
                   (atomic_load(sb_word_at(bag, index)) & ~SB_WANTED) == biased
               ? index
               : SB_NONE;
}

static uint32_t claim_seat(const struct sb_bag *bag, uint32_t member)
{
    /* Pools start at different seats, or a few in turn would fill one set of the cache. */
    uint32_t first = 1 + (uint32_t)(sb_header(bag)->pool_id % FIRST_SEATS);
    for (uint32_t step = 0, count = sb_seats_for(sb_slot_count(bag)); step < count; step++) {
        uint32_t seat = (first + step) % count;
        uint32_t vacant = 0;
        if (sb_seat_member(bag, seat) != SB_NONE)
            continue;
        sb_raise(&sb_header(bag)->seat_high_water,
                 seat + 1); /* first, so that a reclaim finds it */
        /* Pairs with sb_seat_free(): the last owner has finished with it. */
        if (atomic_compare_exchange_strong(&sb_seat_at(bag, seat)->member, &vacant, member + 1))
            return seat;
    }
    return SB_NONE;
}

uint64_t sb_seat_take(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    if (atomic_load(sb_word_at(bag, index)) != granted || atomic_load(&sb_header(bag)->bias_is_off))
        return 0;
    uint32_t number = claim_seat(bag, sb_word_owner(granted));
    if (number == SB_NONE)
        return 0;
    struct sb_seat *seat = sb_seat_at(bag, number);
    uint64_t serial = (atomic_load(&seat->biased) & SB_GENERATION_MASK) + SB_GENERATION_ONE;
    uint64_t biased = sb_word_moved(serial, SB_BIASED, number);
    atomic_store(&seat->biased, biased);
    atomic_store(&seat->slot, index);
    atomic_store(&seat->word, SB_WORD_RETURNED(granted));
    atomic_store(&seat->outcome, biased);
    if (atomic_compare_exchange_strong(sb_word_at(bag, index), &granted, biased))
        return biased;
    sb_seat_free(bag, number);
    return 0;
}

/* The word must be WANTED. It stays so, since whoever set that bit may be relying on it. */
static uint64_t settle(const struct sb_bag *bag, uint32_t index, uint64_t biased, uint64_t proposal)
{
    uint64_t outcome = biased;
    if (atomic_compare_exchange_strong(&sb_seat_of(bag, biased)->outcome, &outcome, proposal))
        outcome = proposal;
    /* If the seat has gone on to a later bias, the word has changed and this fails. */
    uint64_t seen = biased | SB_WANTED;
    if (atomic_compare_exchange_strong(sb_word_at(bag, index), &seen, outcome | SB_WANTED) &&
        sb_word_state(outcome) == SB_FREE)
        sb_hint_set(bag, index);
    return outcome;
}

uint64_t sb_seat_settle(const struct sb_bag *bag, uint32_t seat, uint64_t proposal)
{
    uint64_t biased = biased_word_of(bag, seat);
    uint32_t index = slot_biased_by(bag, biased);
    if (index == SB_NONE)
        return atomic_load(&sb_seat_at(bag, seat)->outcome);
    sb_slot_want(bag, index);
    return settle(bag, index, biased, proposal);
}

void sb_seat_free(const struct sb_bag *bag, uint32_t seat)
{
    atomic_store(&sb_seat_at(bag, seat)->member, 0);
}

void sb_seat_vacate(const struct sb_bag *bag, uint32_t seat)
{
    sb_seat_settle(bag, seat, atomic_load(&sb_seat_at(bag, seat)->word));
    sb_seat_free(bag, seat);
}

uint32_t sb_seats_find_free(const struct sb_bag *bag)
{
    uint32_t busy = SB_NONE;
    for (uint32_t seat = 0, high_water = sb_seat_high_water(bag); seat < high_water; seat++) {
        uint32_t index = slot_biased_by(bag, biased_word_of(bag, seat));
        uint64_t word = index == SB_NONE ? 0 : sb_load_word(bag, index);
        if (sb_word_state(word) != SB_FREE)
            continue;
        for (int pauses = 0; pauses < OWNER_PAUSES / 4; pauses++)
            sb_pause();
        if (sb_load_word(bag, index) == word)
            return index;
        busy = index;
    }
    return busy;
}

static bool may_work(const struct sb_bag *bag)
{
    return !bag->work_budget || *bag->work_budget > 0;
}

/* False if the kernel refuses. The slow way is then the only one, so no more slots are biased. */
static bool barrier(const struct sb_bag *bag)
{
    if (bag->work_budget)
        *bag->work_budget -= WORK_BUDGET_PER_BARRIER;
    sb_count(&sb_header(bag)->counters.revocations);
    if (sb_barrier_all_threads()) /* (B) */
        return true;
    atomic_store(&sb_header(bag)->bias_is_off, true);
    return false;
}

static void settle_after_barrier(const struct sb_bag *bag, uint32_t index, uint64_t biased)
{
    settle(bag, index, biased, atomic_load(&sb_seat_of(bag, biased)->word));
}

/* Not inlined, so that only a revocation needs its stack. */
__attribute__((noinline)) static void revoke_seats(const struct sb_bag *bag, uint32_t count)
{
    uint64_t wanted[SB_MAX_SEATS];
    uint32_t found = 0;
    for (uint32_t seat = 0; seat < count; seat++) {
        uint64_t biased = biased_word_of(bag, seat);
        uint32_t index = slot_biased_by(bag, biased);
        if (index != SB_NONE && sb_slot_want(bag, index) == (biased | SB_WANTED))
            wanted[found++] = biased;
    }
    if (found && !barrier(bag)) {
        sb_barrier_by_waiting();
        if (bag->work_budget)
            *bag->work_budget /= 2;
    }
    for (uint32_t i = 0; i < found; i++) {
        uint32_t index = slot_biased_by(bag, wanted[i]);
        if (index != SB_NONE)
            settle_after_barrier(bag, index, wanted[i]);
    }
}

void sb_seats_revoke_all(const struct sb_bag *bag)
{
    uint32_t high_water = sb_seat_high_water(bag);
    if (high_water && may_work(bag))
        revoke_seats(bag, high_water);
}

uint64_t sb_slot_unbias(const struct sb_bag *bag, uint32_t index)
{
    uint64_t word = atomic_load(sb_word_at(bag, index));
    if (sb_word_state(word) != SB_BIASED || slot_biased_by(bag, word & ~SB_WANTED) != index ||
        !may_work(bag))
        return sb_word_state(word) == SB_BIASED ? atomic_load(sb_word_at(bag, index)) : word;
    word = sb_slot_want(bag, index);
    if (sb_word_state(word) != SB_BIASED || !(word & SB_WANTED))
        return word;
    for (int pauses = 0; pauses < OWNER_PAUSES; pauses++) {
        sb_pause();
        if (atomic_load(sb_word_at(bag, index)) != word)
            return atomic_load(sb_word_at(bag, index));
    }
    if (barrier(bag))
        settle_after_barrier(bag, index, word & ~SB_WANTED);
    else
        sb_seats_revoke_all(bag);
    return atomic_load(sb_word_at(bag, index));
}
