#include "shm/stream.h"

#include "shm/cell.h"
#include "shm/fan_out.h"

#define EVERY_THREAD 0

void sb_stream_set_finished(const struct sb_bag *bag, uint32_t queue, bool finished)
{
    if (!atomic_exchange(&sb_queue_state_of(bag, queue)->finished, finished) && finished)
        sb_cells_wake_all(bag);
}

/* The queue that has this word, or is about to get it. */
static uint32_t destination_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    if (sb_word_state(word) == SB_QUEUED)
        return sb_word_owner(word);
    if (sb_word_state(word) == SB_LEAVING && word & SB_ADDRESSED)
        return sb_message_info_of(bag, index, sb_word_queued(word, 0)).queue;
    return sb_reference_pending_queue(bag, index, word);
}

static bool is_received_by(const struct sb_bag *bag, uint32_t index, uint64_t word, uint32_t member,
                           uint32_t thread)
{
    uint64_t mark = atomic_load(&sb_slot_at(bag, index)->receiver);
    return thread && sb_word_is(word, SB_HELD, member) &&
           (mark == sb_receiver_mark(word, thread) || mark == sb_receiver_mark(word, EVERY_THREAD));
}

void sb_stream_note_imported(const struct sb_bag *bag, struct sb_grant grant)
{
    if (!sb_word_is_message(grant.word))
        return;
    /* (W): a thread of this member may be waiting for the end. */
    atomic_store(&sb_slot_at(bag, grant.index)->receiver,
                 sb_receiver_mark(grant.word, EVERY_THREAD));
    if (sb_queue_is_finished(bag, sb_message_info_of(bag, grant.index, grant.word).queue))
        sb_cells_wake_all(bag);
}

bool sb_stream_has_ended(const struct sb_bag *bag, uint32_t line, uint32_t member, uint32_t thread)
{
    if (!sb_queue_is_finished(bag, line))
        return false;
    if (line >= SB_ROOM)
        return true;
    if (!sb_may_walk_words(bag))
        return false; /* the waiters' own rechecks will tell */
    bool some_are_held = false;
    bool holds_one = false;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);) {
        uint64_t word = atomic_load(sb_word_at(bag, walk.index));
        if (sb_word_is_message(word) && !(word & SB_WANTED)) /* or its return would wake nobody */
            word = sb_slot_want(bag, walk.index);
        uint32_t to = destination_of(bag, walk.index, word);
        if (to == line)
            return false;
        uint32_t from =
            sb_word_is_message(word) ? sb_message_info_of(bag, walk.index, word).queue : SB_NONE;
        uint32_t live = line % SB_MAX_QUEUES; /* whose messages may become dead letters yet */
        if (from != line && from != live && to != live)
            continue;
        some_are_held = true;
        holds_one |= is_received_by(bag, walk.index, word, member, thread);
    }
    return !some_are_held || holds_one;
}

void sb_stream_wake_if_ended(const struct sb_bag *bag, uint32_t queue)
{
    if (sb_cells_any(bag) && sb_stream_has_ended(bag, queue % SB_MAX_QUEUES, SB_NONE, 0))
        sb_cells_wake_all(bag);
}
