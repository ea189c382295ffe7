#include "shm/ring.h"

#include <sys/param.h>

#define LEAST_RING_SIZE 1024u
#define TRIES 4096

/* A ring entry: | lap 20 | generation 24 | index 20 |. Zero is the lap before the first. */
#define INDEX_BITS 20
#define LAP_SHIFT 44
#define GENERATION_MASK ((UINT64_C(1) << (LAP_SHIFT - INDEX_BITS)) - 1)

_Static_assert(SB_MAX_SLOTS >> INDEX_BITS == 1, "an index fills its field");

uint32_t sb_ring_size_for(uint32_t slots)
{
    uint32_t size = LEAST_RING_SIZE;
    while (size < 4 * slots)
        size *= 2;
    return size;
}

static _Atomic uint64_t *entry_at(const struct sb_bag *bag, uint32_t queue, uint64_t position)
{
    _Atomic uint64_t *rings = (_Atomic uint64_t *)(void *)&bag->queues[bag->queue_count];
    return &rings[(size_t)queue * bag->ring_size + (position & (bag->ring_size - 1))];
}

static uint64_t lap_bits(const struct sb_bag *bag, uint64_t position)
{
    return ((position >> __builtin_ctz(bag->ring_size)) + 1) << LAP_SHIFT;
}

/* 0 if the entry was pushed at this position; less if none has been; more if it is overwritten. */
static int64_t laps_ahead(const struct sb_bag *bag, uint64_t entry, uint64_t position)
{
    return (int64_t)(entry - lap_bits(bag, position)) >> LAP_SHIFT;
}

static bool is_of_lap(const struct sb_bag *bag, uint64_t entry, uint64_t position)
{
    return laps_ahead(bag, entry, position) == 0;
}

/* Each retry is someone else's progress, so members go on. The daemon must not spin on rubbish. */
static bool may_try(const struct sb_bag *bag, uint32_t tries)
{
    return !bag->work_budget || tries < TRIES;
}

static uint32_t index_of(uint64_t entry)
{
    return (uint32_t)entry % SB_MAX_SLOTS;
}

static void step_past(_Atomic uint64_t *counter, uint64_t position)
{
    atomic_compare_exchange_strong(counter, &position, position + 1);
}

void sb_ring_push(const struct sb_bag *bag, uint32_t queue, uint32_t index, uint64_t word)
{
    _Atomic uint64_t *tail = &bag->queues[queue].tail;
    uint64_t what = (sb_word_generation(word) & GENERATION_MASK) << INDEX_BITS | index;
    for (uint32_t tries = 0; may_try(bag, tries); tries++) {
        uint64_t position = atomic_load(tail);
        _Atomic uint64_t *entry = entry_at(bag, queue, position);
        uint64_t old = atomic_load(entry);
        if (atomic_load(tail) != position)
            continue;
        bool pushed = !is_of_lap(bag, old, position) &&
                      atomic_compare_exchange_strong(entry, &old, lap_bits(bag, position) | what);
        step_past(tail, position);
        if (pushed)
            return;
    }
}

static bool entry_matches(uint64_t entry, uint64_t word, uint32_t queue)
{
    return sb_word_is(word, SB_QUEUED, queue) &&
           !((sb_word_generation(word) ^ entry >> INDEX_BITS) & GENERATION_MASK);
}

bool sb_ring_find_head(const struct sb_bag *bag, uint32_t queue, struct sb_queued *found)
{
    _Atomic uint64_t *head = &bag->queues[queue].head;
    for (uint32_t tries = 0; may_try(bag, tries); tries++) {
        uint64_t position = atomic_load(head);
        uint64_t entry = atomic_load(entry_at(bag, queue, position));
        *found = (struct sb_queued){.index = index_of(entry), .position = position};
        bool filled = is_of_lap(bag, entry, position);
        if (filled && sb_has_word(bag, found->index))
            found->word = atomic_load(sb_word_at(bag, found->index));
        if (entry_matches(entry, found->word, queue))
            return true;
        /* If a later lap has overwritten a message's entry, the daemon will push it again. */
        if (laps_ahead(bag, entry, position) >= 0)
            step_past(head, position);
        else if (atomic_load(head) == position)
            break;
    }
    return false;
}

void sb_ring_pop(const struct sb_bag *bag, uint32_t queue, uint64_t position)
{
    step_past(&bag->queues[queue].head, position);
}

bool sb_ring_has_entry(const struct sb_bag *bag, uint32_t queue, uint64_t position)
{
    return is_of_lap(bag, atomic_load(entry_at(bag, queue, position)), position);
}

uint32_t sb_ring_length(const struct sb_bag *bag, uint32_t queue)
{
    /* The tail first, or entries that came and went between the two reads would count. */
    uint64_t tail = atomic_load(&bag->queues[queue].tail);
    struct sb_queued first;
    if (!sb_ring_find_head(bag, queue, &first))
        return 0;
    return tail <= first.position ? 1 : (uint32_t)MIN(tail - first.position, bag->ring_size);
}

bool sb_ring_has_others(const struct sb_bag *bag, uint32_t queue, uint32_t index, uint32_t count)
{
    uint64_t position = atomic_load(&bag->queues[queue].head);
    for (uint32_t step = 0; count && step < bag->ring_size; step++, position++) {
        uint64_t entry = atomic_load(entry_at(bag, queue, position));
        if (!is_of_lap(bag, entry, position))
            break;
        count -= index_of(entry) != index && sb_has_word(bag, index_of(entry)) &&
                 entry_matches(entry, atomic_load(sb_word_at(bag, index_of(entry))), queue);
    }
    return !count;
}

void sb_ring_strike_out(const struct sb_bag *bag, uint32_t queue, uint64_t words[], uint32_t count)
{
    struct sb_queued first = {0};
    sb_ring_find_head(bag, queue, &first); /* which may be laps behind, if nobody receives */
    uint64_t position = first.position;
    for (uint32_t step = 0; step < bag->ring_size; step++, position++) {
        uint64_t entry = atomic_load(entry_at(bag, queue, position));
        if (!is_of_lap(bag, entry, position))
            return;
        if (index_of(entry) < count && entry_matches(entry, words[index_of(entry)], queue))
            words[index_of(entry)] = 0;
    }
}
