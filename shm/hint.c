/*
 * Orderings (H): all sequentially consistent. A clearer clears a bit and then reads what the bit
 * stands for; a setter changes that and then reads the bit. One of the two sees the other.
 */
#include "shm/hint.h"

/* Up to this many slots fifo is exact. In a larger pool it goes round, a window at a time. */
#define FIFO_WINDOW 128u

static uint64_t bit_of(uint32_t index)
{
    return UINT64_C(1) << (index % 64);
}

static void set_bit(_Atomic uint64_t *bits, uint32_t index)
{
    if (!(atomic_load(&bits[index / 64]) & bit_of(index)))
        atomic_fetch_or(&bits[index / 64], bit_of(index));
}

static void clear_bit(_Atomic uint64_t *bits, uint32_t index)
{
    atomic_fetch_and(&bits[index / 64], ~bit_of(index));
}

void sb_hint_set(const struct sb_bag *bag, uint32_t index)
{
    set_bit(bag->segment->hints, index);
    set_bit(sb_header(bag)->hint_summary, index / 64);
}

void sb_hint_repair(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    enum sb_state state = sb_word_state(word);
    if (state == SB_FREE || (sb_word_has_holder(word) && !(word & SB_WANTED)))
        sb_hint_set(bag, index);
}

static bool is_free_else_clear(const struct sb_bag *bag, uint32_t index, uint64_t *word)
{
    *word = atomic_load(sb_word_at(bag, index));
    if (sb_word_state(*word) == SB_FREE)
        return true;
    clear_bit(bag->segment->hints, index);
    *word = atomic_load(sb_word_at(bag, index));
    if (sb_word_state(*word) != SB_BIASED) /* WANTED would end a bias, for a slot in use */
        *word = sb_slot_want(bag, index);
    if (sb_word_state(*word) != SB_FREE)
        return false;
    sb_hint_set(bag, index); /* it came back by the fast path before WANTED was set */
    return true;
}

static uint32_t find_in_group(const struct sb_bag *bag, uint32_t group, uint32_t count,
                              uint64_t *word)
{
    _Atomic uint64_t *hints = &bag->segment->hints[group];
    for (uint64_t bits = atomic_load(hints); bits; bits &= bits - 1) {
        uint32_t index = group * 64 + (uint32_t)__builtin_ctzll(bits);
        if (index < count && is_free_else_clear(bag, index, word))
            return index;
    }
    clear_bit(sb_header(bag)->hint_summary, group);
    if (atomic_load(hints))
        set_bit(sb_header(bag)->hint_summary, group);
    return SB_NONE;
}

uint32_t sb_hint_find(const struct sb_bag *bag, uint64_t *word)
{
    const _Atomic uint64_t *summary = sb_header(bag)->hint_summary;
    uint32_t count = sb_slot_count(bag);
    for (uint32_t row = 0; row * 64 * 64 < count; row++) {
        for (uint64_t groups = atomic_load(&summary[row]); groups; groups &= groups - 1) {
            uint32_t group = row * 64 + (uint32_t)__builtin_ctzll(groups);
            uint32_t index = find_in_group(bag, group, count, word);
            if (index != SB_NONE)
                return index;
        }
    }
    return SB_NONE;
}

uint32_t sb_hint_find_oldest(const struct sb_bag *bag, uint32_t from, uint64_t *word)
{
    uint32_t count = sb_slot_count(bag);
    uint32_t oldest = SB_NONE;
    uint32_t oldest_ticket = 0;
    for (uint32_t step = 0; step < sb_min(count, FIFO_WINDOW); step++) {
        uint32_t index = count <= FIFO_WINDOW ? step : (from + step) % count;
        uint64_t seen = sb_hint_is_set(bag, index) ? atomic_load(sb_word_at(bag, index)) : 0;
        if (sb_word_state(seen) != SB_FREE)
            continue;
        uint32_t ticket =
            atomic_load_explicit(&sb_slot_at(bag, index)->order, memory_order_relaxed);
        if (oldest == SB_NONE || (int32_t)(ticket - oldest_ticket) < 0) {
            oldest = index;
            oldest_ticket = ticket;
            *word = seen;
        }
    }
    return oldest;
}
