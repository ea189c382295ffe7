/* One process's view of a segment. Every index read from shared memory is bounded here. */
#ifndef SB_SHM_BAG_H
#define SB_SHM_BAG_H

#include "shm/layout.h"

struct sb_bag {
    struct sb_segment *segment;
    uint32_t capacity; /* slots that this mapping covers */
    /*
     * The daemon's cap on the work that a segment's contents can cause; NULL in members.
     * When it runs out the wait list seems empty, and the waiters' own rechecks take over.
     */
    int64_t *work_budget;
    struct sb_queue *queues; /* NULL if it has none */
    uint32_t queue_count;
    uint32_t ring_size;
};

static inline struct sb_header *sb_header(const struct sb_bag *bag)
{
    return &bag->segment->header;
}

static inline _Atomic uint64_t *sb_word_at(const struct sb_bag *bag, uint32_t index)
{
    return &bag->segment->slots[index].word;
}

static inline struct sb_seat *sb_seat_at(const struct sb_bag *bag, uint32_t seat)
{
    return &bag->segment->seats[seat];
}

static inline struct sb_seat *sb_seat_of(const struct sb_bag *bag, uint64_t biased)
{
    return sb_seat_at(bag, sb_word_owner(biased) % SB_MAX_SEATS);
}

#define SB_SEAT_READS 64 /* each retry means that a whole bias came and went */

/* For those who only read: a biased slot's word is as it would be without the bias. */
static inline uint64_t sb_load_word(const struct sb_bag *bag, uint32_t index)
{
    uint64_t word = atomic_load(sb_word_at(bag, index));
    for (int reads = 0; sb_word_state(word) == SB_BIASED && reads < SB_SEAT_READS; reads++) {
        uint64_t biased = word & ~SB_WANTED;
        uint64_t seated = atomic_load(&sb_seat_of(bag, biased)->word);
        uint64_t outcome = atomic_load(&sb_seat_of(bag, biased)->outcome);
        word = atomic_load(sb_word_at(bag, index));
        if ((word & ~SB_WANTED) == biased)
            return outcome == biased ? seated : outcome;
    }
    return word;
}

static inline struct sb_word sb_read_word(const struct sb_bag *bag, uint32_t index)
{
    return sb_word_decode(sb_load_word(bag, index));
}

/*
 * Sets WANTED, which anyone may do to any word, and gives the word as it is afterwards. An OR
 * cannot fail, where a CAS could lose for ever to a holder that cycles at full speed.
 */
static inline uint64_t sb_slot_want(const struct sb_bag *bag, uint32_t index)
{
    atomic_fetch_or(sb_word_at(bag, index), SB_WANTED);
    return atomic_load(sb_word_at(bag, index));
}

static inline struct sb_slot *sb_slot_at(const struct sb_bag *bag, uint32_t index)
{
    return &bag->segment->slots[index];
}

static inline uint32_t sb_rules(const struct sb_bag *bag)
{
    return atomic_load(&sb_header(bag)->rules);
}

/* Pairs with the store in sb_bag_grow(): the words below the count are reserved. */
static inline uint32_t sb_slot_count(const struct sb_bag *bag)
{
    return sb_min(atomic_load(&sb_header(bag)->slot_count), bag->capacity);
}

/* No slot from here up has ever been held or offered, so a dead member's words are all below. */
static inline uint32_t sb_slot_high_water(const struct sb_bag *bag)
{
    return sb_min(atomic_load(&sb_header(bag)->slot_high_water), sb_slot_count(bag));
}

static inline void sb_raise(_Atomic uint32_t *high_water, uint32_t at_least)
{
    uint32_t seen = atomic_load(high_water);
    while (seen < at_least && !atomic_compare_exchange_weak(high_water, &seen, at_least)) {
    }
}

/* Relaxed: a statistic orders nothing. */
static inline void sb_count(_Atomic uint64_t *counter)
{
    atomic_fetch_add_explicit(counter, 1, memory_order_relaxed);
}

/* Whether a waiter for this many must let others pass, because too few slots work. */
static inline bool sb_exceeds_working(const struct sb_bag *bag, uint32_t need)
{
    uint32_t limit = need > 1 ? atomic_load(&sb_header(bag)->working_limit) : 0; /* (W) */
    return limit && need > limit;
}

#endif
