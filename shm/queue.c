#include "shm/queue.h"

#include "shm/cell.h"
#include "shm/hint.h"
#include "shm/room.h"
#include "shm/waker.h"

static void wake_receiver(const struct sb_bag *bag, uint32_t queue)
{
    if (sb_cells_any(bag))
        sb_cells_wake_receiver(bag, queue);
}

int sb_queue_address(const struct sb_bag *bag, uint32_t index, uint64_t word,
                     struct sb_message_info *info)
{
    info->position = atomic_load(&bag->queues[info->queue].tail);
    return sb_message_write(bag, index, sb_word_queued(word, info->queue), info);
}

void sb_queue_commit(const struct sb_bag *bag, uint32_t index, uint64_t leaving, uint32_t queue)
{
    uint64_t queued = sb_word_queued(leaving, queue);
    sb_slot_move(bag, index, leaving, queued);
    struct sb_waker waker = sb_waker_begin(bag);
    sb_ring_push(bag, queue, index, queued);
    wake_receiver(bag, queue);
    sb_waker_end(bag, waker);
}

int sb_queue_send(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                  struct sb_message_info *info)
{
    if (!sb_begin_sending(bag, index, granted))
        return -ESTALE;
    uint64_t leaving = sb_word_sending(granted);
    int rc = sb_queue_address(bag, index, leaving, info);
    if (rc == 0) {
        atomic_fetch_or(sb_word_at(bag, index), SB_ADDRESSED); /* (F) */
        leaving |= SB_ADDRESSED;
        rc = sb_queue_refuses(bag, info->queue, index, granted) ? -EPIPE : 0;
    }
    if (rc < 0)
        sb_slot_move(bag, index, leaving, granted);
    else
        sb_queue_commit(bag, index, leaving, info->queue);
    return rc;
}

/* Set while some word of these messages or dead letters has SB_REDELIVERED. */
static _Atomic uint32_t *redelivery_flag(const struct sb_bag *bag, uint32_t queue)
{
    return queue < SB_DEAD_LETTERS ? &bag->queues[queue].has_redeliveries
                                   : &sb_queue_state_of(bag, queue)->has_dead_letters;
}

static void announce_redelivery(const struct sb_bag *bag, uint32_t queue)
{
    atomic_store(redelivery_flag(bag, queue), true); /* (W) */
    wake_receiver(bag, queue);
}

/* Counts before the step: a kill in between may count a message twice, but never not at all. */
static bool note_failure(const struct sb_bag *bag, struct sb_message_info *info)
{
    struct sb_queue_states *states = &bag->segment->queue_states;
    if (info->redeliveries < atomic_load(&states->redeliver)) {
        sb_count(&bag->queues[info->queue].redelivered);
        info->redeliveries++;
    } else if (atomic_load(&states->drops_dead_letters)) {
        sb_count(&bag->queues[info->queue].dropped);
        return false;
    } else {
        sb_count(&sb_queue_state_of(bag, info->queue)->dead_lettered);
        info->queue += SB_DEAD_LETTERS;
        info->redeliveries = 1; /* from here on it only says that there were some */
    }
    return true;
}

bool sb_queue_put_back(const struct sb_bag *bag, uint32_t index, uint64_t word, bool failed)
{
    struct sb_message_info info = sb_message_info_of(bag, index, word);
    if (!sb_has_queue(bag, info.queue) ||
        (failed && info.queue < SB_DEAD_LETTERS && !note_failure(bag, &info)))
        return false;
    uint64_t queued = sb_word_queued(word, info.queue) | SB_REDELIVERED;
    sb_message_write(bag, index, queued, &info);
    struct sb_waker waker = sb_waker_begin(bag);
    sb_slot_move(bag, index, word, queued);
    announce_redelivery(bag, info.queue);
    sb_waker_end(bag, waker);
    return true;
}

static bool is_redelivery(uint64_t word, uint32_t queue)
{
    return sb_word_is(word, SB_QUEUED, queue) && word & SB_REDELIVERED;
}

/* Gives their number. */
__attribute__((noinline)) static uint32_t
walk_redeliveries(const struct sb_bag *bag, uint32_t queue, struct sb_queued *oldest)
{
    uint32_t count = 0;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);) {
        uint64_t word = atomic_load(sb_word_at(bag, walk.index));
        if (!is_redelivery(word, queue))
            continue;
        uint64_t position = sb_message_info_of(bag, walk.index, word).position;
        if (count++ == 0 || position < oldest->position)
            *oldest = (struct sb_queued){.index = walk.index, .word = word, .position = position};
    }
    return count;
}

static uint32_t find_redeliveries(const struct sb_bag *bag, uint32_t queue,
                                  struct sb_queued *oldest)
{
    return atomic_load(redelivery_flag(bag, queue)) && sb_may_walk_words(bag)
               ? walk_redeliveries(bag, queue, oldest)
               : 0;
}

uint32_t sb_queue_backlog(const struct sb_bag *bag, uint32_t line)
{
    if (line >= SB_ROOM)
        return sb_min(sb_room_left(bag, line - SB_ROOM), 2);
    struct sb_queued found;
    uint32_t count = find_redeliveries(bag, line, &found);
    if (line < SB_DEAD_LETTERS && sb_ring_find_head(bag, line, &found))
        count += 1u + sb_ring_has_entry(bag, line, found.position + 1);
    return sb_min(count, 2);
}

uint32_t sb_queue_depth(const struct sb_bag *bag, uint32_t queue)
{
    uint32_t count = find_redeliveries(bag, queue, &(struct sb_queued){0});
    return count + (queue < SB_DEAD_LETTERS ? sb_ring_length(bag, queue) : 0);
}

/*
 * A message's return may be a fast one, unless somebody waits or the slot has no hint. (W): a
 * waiter does not set WANTED on a word that it finds queued, so the receiver looks for waiters.
 */
static inline void want_if_needed(const struct sb_bag *bag, uint32_t index)
{
    if (!sb_is_reference(bag, index) && !(atomic_load(sb_word_at(bag, index)) & SB_WANTED) &&
        (sb_cells_any(bag) || !sb_hint_is_set(bag, index)))
        sb_slot_want(bag, index);
}

__attribute__((always_inline)) static inline bool take(const struct sb_bag *bag, uint32_t queue,
                                                       uint32_t keep, uint64_t message_flag,
                                                       uint32_t member, struct sb_grant *grant)
{
    for (struct sb_queued found;;) {
        uint32_t redeliveries = find_redeliveries(bag, queue, &found);
        if (!redeliveries && (queue >= SB_DEAD_LETTERS || !sb_ring_find_head(bag, queue, &found)))
            return false;
        uint32_t newer = redeliveries ? redeliveries - 1 : 0;
        if (keep > newer && !sb_ring_has_others(bag, queue, found.index, keep - newer))
            return false;
        uint64_t granted = sb_word_moved(found.word, SB_HELD, member) + SB_GENERATION_ONE;
        granted |= message_flag ? message_flag | (found.word & SB_SECOND_HEADER) : 0;
        if (!sb_slot_move(bag, found.index, found.word & ~SB_SLOW_BITS, granted))
            continue;
        want_if_needed(bag, found.index);
        *grant = (struct sb_grant){.word = granted, .index = found.index};
        if (!redeliveries) {
            sb_ring_pop(bag, queue, found.position);
            sb_room_made(bag, queue);
        }
        return true;
    }
}

bool sb_queue_claim(const struct sb_bag *bag, uint32_t line, uint32_t member,
                    struct sb_grant *grant)
{
    if (line < SB_ROOM)
        return take(bag, line, 0, SB_MESSAGE, member, grant);
    *grant = (struct sb_grant){.index = SB_NONE};
    return sb_room_take(bag, line - SB_ROOM);
}

bool sb_queue_remove(const struct sb_bag *bag, uint32_t queue, uint32_t keep, uint32_t member,
                     struct sb_grant *grant)
{
    return take(bag, queue, keep, 0, member, grant);
}

/* (W) with sb_queue_put_back(): a member may have put one back since the words were read. */
static void clear_redeliveries(const struct sb_bag *bag, uint32_t queue)
{
    if (atomic_load(redelivery_flag(bag, queue)) && sb_may_walk_words(bag) &&
        atomic_exchange(redelivery_flag(bag, queue), false) &&
        walk_redeliveries(bag, queue, &(struct sb_queued){0}))
        announce_redelivery(bag, queue);
}

/* A word that is in no ring, yet queued both before and after they are read, was not pushed. */
void sb_queues_repair(const struct sb_bag *bag, struct sb_word_walk walk, uint64_t scratch[])
{
    bool had_redeliveries[SB_ROOM] = {false};
    for (struct sb_word_walk each = walk; sb_walk_next(&each);) {
        uint64_t word = atomic_load(sb_word_at(bag, each.index)) & ~SB_SLOW_BITS;
        uint32_t queue = sb_word_owner(word);
        if (sb_word_state(word) != SB_QUEUED || !sb_has_queue(bag, queue))
            continue;
        if (word & SB_REDELIVERED)
            had_redeliveries[queue] = true;
        else if (queue < SB_DEAD_LETTERS)
            scratch[each.index] = word;
    }
    for (uint32_t queue = SB_NONE; (queue = sb_next_line(bag, queue)) < SB_ROOM;) {
        if (had_redeliveries[queue])
            atomic_store(redelivery_flag(bag, queue), true);
        else
            clear_redeliveries(bag, queue);
        if (queue < SB_DEAD_LETTERS)
            sb_ring_strike_out(bag, queue, scratch, walk.end);
    }
    for (uint32_t pushes = 0; pushes < SB_MAX_MEMBERS && sb_walk_next(&walk);) {
        uint64_t word = scratch[walk.index];
        if (!word || !sb_slot_is_held(bag, walk.index, word))
            continue;
        sb_ring_push(bag, sb_word_owner(word), walk.index, word);
        wake_receiver(bag, sb_word_owner(word));
        pushes++;
    }
}
