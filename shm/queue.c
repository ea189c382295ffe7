#include "shm/queue.h"

#include "shm/cell.h"
#include "shm/waker.h"

#define LEAST_RING_SIZE 1024u
#define TRIES 4096

/* A ring entry: | lap 20 | generation 24 | index 20 |. Zero is the lap before the first. */
#define INDEX_BITS 20
#define LAP_SHIFT 44
#define GENERATION_MASK ((UINT64_C(1) << (LAP_SHIFT - INDEX_BITS)) - 1)

/*
 * A header's address: | generation when sent 8 | queue 8 | length 48 |. Each receive raises the
 * word's generation, so redeliveries need no counter that a killed daemon could leave wrong.
 */
#define QUEUE_SHIFT 48
#define SENT_AT_SHIFT 56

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

static void push(const struct sb_bag *bag, uint32_t queue, uint32_t index, uint64_t word)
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

static struct sb_message_header *message_header_of(const struct sb_bag *bag, uint32_t index,
                                                   uint64_t word)
{
    return &sb_slot_at(bag, index)->message_headers[(word & SB_SECOND_HEADER) != 0];
}

/* Relaxed, here and below: (Q) publishes the header. */
struct sb_message_info sb_message_info_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    uint64_t address =
        atomic_load_explicit(&message_header_of(bag, index, word)->address, memory_order_relaxed);
    uint64_t receives = sb_word_generation(word) - (address >> SENT_AT_SHIFT);
    return (struct sb_message_info){.length = address & ((UINT64_C(1) << QUEUE_SHIFT) - 1),
                                    .queue = (uint8_t)(address >> QUEUE_SHIFT),
                                    .redeliveries = (uint8_t)(receives - 1)};
}

static uint64_t ticket_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    return atomic_load_explicit(&message_header_of(bag, index, word)->ticket, memory_order_relaxed);
}

static uint64_t queued_word(uint64_t word, uint32_t queue, uint64_t flags)
{
    return sb_word_moved(word, SB_QUEUED, queue) | flags;
}

static void wake_receiver(const struct sb_bag *bag, uint32_t queue)
{
    if (sb_cells_any(bag))
        sb_cells_wake_receiver(bag, queue);
}

bool sb_queue_send(const struct sb_bag *bag, uint32_t index, uint64_t granted, uint32_t queue,
                   uint64_t length)
{
    uint64_t leaving = sb_word_moved(granted, SB_LEAVING, sb_word_owner(granted)) |
                       (granted & (SB_MESSAGE | SB_SECOND_HEADER));
    if (sb_word_state(granted) != SB_HELD || !sb_slot_move(bag, index, granted, leaving))
        return false;
    uint64_t queued = queued_word(granted, queue, ~granted & SB_SECOND_HEADER);
    struct sb_message_header *message_header = message_header_of(bag, index, queued);
    uint64_t address =
        sb_word_generation(granted) << SENT_AT_SHIFT | (uint64_t)queue << QUEUE_SHIFT | length;
    atomic_store_explicit(&message_header->address, address, memory_order_relaxed);
    atomic_store_explicit(&message_header->ticket, atomic_load(&bag->queues[queue].tail),
                          memory_order_relaxed);
    if (!sb_slot_move(bag, index, leaving, queued))
        return false;
    struct sb_waker waker = sb_waker_begin(bag);
    push(bag, queue, index, queued);
    wake_receiver(bag, queue);
    sb_waker_end(bag, waker);
    return true;
}

static void announce_redelivery(const struct sb_bag *bag, uint32_t queue)
{
    atomic_store(&bag->queues[queue].has_redeliveries, true); /* (W) */
    wake_receiver(bag, queue);
}

bool sb_queue_redeliver(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    struct sb_message_info info = sb_message_info_of(bag, index, granted);
    if (info.queue >= bag->queue_count)
        return false;
    if (!sb_slot_move(
            bag, index, granted,
            queued_word(granted, info.queue, SB_REDELIVERED | (granted & SB_SECOND_HEADER))))
        return false;
    announce_redelivery(bag, info.queue);
    return true;
}

void sb_queue_put_back(const struct sb_bag *bag, struct sb_grant grant)
{
    if (grant.lease_flags & SB_REDELIVERED) {
        /* So that this receive does not count against the pool's `redeliver`. */
        atomic_fetch_add(&message_header_of(bag, grant.index, grant.word)->address,
                         UINT64_C(1) << SENT_AT_SHIFT);
        sb_queue_redeliver(bag, grant.index, grant.word);
        return;
    }
    struct sb_message_info info = sb_message_info_of(bag, grant.index, grant.word);
    sb_queue_send(bag, grant.index, grant.word, info.queue, info.length);
}

/* A message in the queue, by its index and word. */
struct queued_message {
    uint32_t index;
    uint64_t word;
    uint64_t position; /* in the ring, if it was found there */
};

static bool is_redelivery(uint64_t word, uint32_t queue)
{
    return sb_word_is(word, SB_QUEUED, queue) && word & SB_REDELIVERED;
}

/* Redelivered messages are older than any in the ring, and too rare to need one. */
static bool find_oldest_redelivery(const struct sb_bag *bag, uint32_t queue,
                                   struct queued_message *found)
{
    if (!atomic_load(&bag->queues[queue].has_redeliveries))
        return false;
    uint64_t oldest = UINT64_MAX;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index));
        if (is_redelivery(word, queue) && ticket_of(bag, index, word) < oldest) {
            oldest = ticket_of(bag, index, word);
            *found = (struct queued_message){.index = index, .word = word};
        }
    }
    return oldest != UINT64_MAX;
}

static bool entry_matches(uint64_t entry, uint64_t word, uint32_t queue)
{
    return sb_word_is(word, SB_QUEUED, queue) &&
           !((sb_word_generation(word) ^ entry >> INDEX_BITS) & GENERATION_MASK);
}

static bool find_head(const struct sb_bag *bag, uint32_t queue, struct queued_message *found)
{
    _Atomic uint64_t *head = &bag->queues[queue].head;
    for (uint32_t tries = 0; may_try(bag, tries); tries++) {
        uint64_t position = atomic_load(head);
        uint64_t entry = atomic_load(entry_at(bag, queue, position));
        *found = (struct queued_message){.index = index_of(entry), .position = position};
        bool filled = is_of_lap(bag, entry, position);
        if (filled && found->index < sb_slot_count(bag))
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

uint32_t sb_queue_backlog(const struct sb_bag *bag, uint32_t queue)
{
    struct queued_message found;
    uint32_t redeliveries = find_oldest_redelivery(bag, queue, &found);
    if (!find_head(bag, queue, &found))
        return redeliveries;
    uint64_t next = found.position + 1;
    return redeliveries || is_of_lap(bag, atomic_load(entry_at(bag, queue, next)), next) ? 2 : 1;
}

bool sb_queue_claim(const struct sb_bag *bag, uint32_t queue, uint32_t member,
                    struct sb_grant *grant)
{
    for (struct queued_message found;;) {
        bool from_ring = !find_oldest_redelivery(bag, queue, &found);
        if (from_ring && !find_head(bag, queue, &found))
            return false;
        uint64_t granted = (sb_word_moved(found.word, SB_HELD, member) + SB_GENERATION_ONE) |
                           SB_MESSAGE | (found.word & SB_SECOND_HEADER);
        /* WANTED, since a waiting borrower does not set it on a word that it finds queued. */
        if (!sb_slot_move(bag, found.index, found.word & ~SB_SLOW_BITS, granted | SB_WANTED))
            continue;
        if (from_ring)
            step_past(&bag->queues[queue].head, found.position);
        *grant = (struct sb_grant){
            .word = granted, .lease_flags = found.word & SB_REDELIVERED, .index = found.index};
        return true;
    }
}

static void exclude_ring_entries(const struct sb_bag *bag, uint32_t queue, uint64_t missing[],
                                 uint32_t high_water)
{
    struct queued_message first;
    find_head(bag, queue, &first); /* which may be laps behind, if nobody receives */
    uint64_t position = first.position;
    for (uint32_t step = 0; step < bag->ring_size; step++, position++) {
        uint64_t entry = atomic_load(entry_at(bag, queue, position));
        if (!is_of_lap(bag, entry, position))
            return;
        if (index_of(entry) < high_water && entry_matches(entry, missing[index_of(entry)], queue))
            missing[index_of(entry)] = 0;
    }
}

/* (W) with sb_queue_redeliver(): a member may have put one back since the words were read. */
static void clear_redeliveries(const struct sb_bag *bag, uint32_t queue)
{
    if (!atomic_exchange(&bag->queues[queue].has_redeliveries, false))
        return;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        if (is_redelivery(atomic_load(sb_word_at(bag, index)), queue)) {
            announce_redelivery(bag, queue);
            return;
        }
    }
}

/* A word that is in no ring, yet queued both before and after they are read, was not pushed. */
void sb_queues_repair(const struct sb_bag *bag, uint64_t scratch[], uint32_t high_water)
{
    bool had_redeliveries[SB_MAX_QUEUES] = {false};
    for (uint32_t index = 0; index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index)) & ~SB_SLOW_BITS;
        uint32_t queue = sb_word_owner(word);
        bool queued = sb_word_state(word) == SB_QUEUED && queue < bag->queue_count;
        scratch[index] = queued && !(word & SB_REDELIVERED) ? word : 0;
        if (queued && word & SB_REDELIVERED)
            had_redeliveries[queue] = true;
    }
    for (uint32_t queue = 0; queue < bag->queue_count; queue++) {
        if (had_redeliveries[queue])
            atomic_store(&bag->queues[queue].has_redeliveries, true);
        else
            clear_redeliveries(bag, queue);
        exclude_ring_entries(bag, queue, scratch, high_water);
    }
    for (uint32_t index = 0, pushes = 0; index < high_water && pushes < SB_MAX_MEMBERS; index++) {
        if (!scratch[index] || !sb_slot_is_held(bag, index, scratch[index]))
            continue;
        push(bag, sb_word_owner(scratch[index]), index, scratch[index]);
        wake_receiver(bag, sb_word_owner(scratch[index]));
        pushes++;
    }
}
