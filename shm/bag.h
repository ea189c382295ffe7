/* One process's view of a segment. Every index read from shared memory is bounded here. */
#ifndef SB_SHM_BAG_H
#define SB_SHM_BAG_H

#include <errno.h>
#include <unistd.h>

#include "common/madvise.h"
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
    struct sb_reference_layout references; /* all zeroes will do for a pool without queues */
    _Atomic int64_t clock_offset_ns;       /* of this process's time namespace; see deadline.h */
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

static inline uint32_t sb_reference_first(const struct sb_bag *bag)
{
    return bag->references.first;
}

/* Pairs with the raise in fan_out.c: the references below this are reserved, and no other was used.
 */
static inline uint32_t sb_reference_end(const struct sb_bag *bag)
{
    if (!bag->references.per_buffer)
        return bag->references.first;
    uint32_t buffers = sb_min(atomic_load(&bag->segment->queue_states.reference_high_water),
                              sb_min(bag->capacity, bag->references.first));
    return bag->references.first + buffers * bag->references.per_buffer;
}

static inline bool sb_is_reference(const struct sb_bag *bag, uint32_t index)
{
    return index >= bag->references.first && bag->references.per_buffer;
}

/* The slot that a word stands for. */
static inline uint32_t sb_buffer_index(const struct sb_bag *bag, uint32_t index)
{
    return sb_is_reference(bag, index)
               ? (index - bag->references.first) / bag->references.per_buffer
               : index;
}

/* Whether there is a slot or a reference with this index. */
static inline bool sb_has_word(const struct sb_bag *bag, uint32_t index)
{
    return index < (sb_is_reference(bag, index) ? sb_reference_end(bag) : sb_slot_count(bag));
}

/* Walks every word that has been used: the slots', and then the references'. */
struct sb_word_walk {
    uint32_t index;
    uint32_t slot_end;
    uint32_t reference_first;
    uint32_t end;
};

static inline struct sb_word_walk sb_walk_words(const struct sb_bag *bag)
{
    uint32_t slots = sb_slot_high_water(bag);
    uint32_t first = bag->references.per_buffer ? bag->references.first : slots;
    return (struct sb_word_walk){.index = SB_NONE,
                                 .slot_end = sb_min(slots, first),
                                 .reference_first = first,
                                 .end = bag->references.per_buffer ? sb_reference_end(bag) : slots};
}

static inline bool sb_walk_next(struct sb_word_walk *walk)
{
    if (++walk->index == walk->slot_end)
        walk->index = walk->reference_first;
    return walk->index < walk->end;
}

/* For any of the queue's lines. */
static inline struct sb_queue_state *sb_queue_state_of(const struct sb_bag *bag, uint32_t queue)
{
    return &bag->segment->queue_states.of[queue % SB_MAX_QUEUES];
}

/* Whether the pool has these messages or dead letters. */
static inline bool sb_has_queue(const struct sb_bag *bag, uint32_t queue)
{
    return queue < SB_ROOM && queue % SB_MAX_QUEUES < bag->queue_count;
}

/* The line after this one, or SB_LINES. The first comes after SB_NONE. */
static inline uint32_t sb_next_line(const struct sb_bag *bag, uint32_t line)
{
    while (++line < SB_LINES && line % SB_MAX_QUEUES >= bag->queue_count) {
    }
    return line;
}

/* Faults part of the segment in by a call that can fail, since a touch could only raise SIGBUS. */
static inline int sb_reserve_pages(void *start, size_t length)
{
    size_t into_page = (uintptr_t)start % (size_t)getpagesize();
    return madvise((char *)start - into_page, into_page + length, MADV_POPULATE_WRITE) < 0 ? -ENOSPC
                                                                                           : 0;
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
