#include "client/lib/ending.h"

#include <string.h>

#include "client/lib/bias.h"
#include "client/lib/connections.h"
#include "client/lib/membership.h"
#include "client/lib/pages.h"
#include "client/lib/revocable.h"
#include "client/lib/turns.h"
#include "shm/export.h"
#include "shm/fan_out.h"
#include "shm/stream.h"

static int release(struct sb_handle *handle, uint32_t index, uint64_t word, uint64_t lease_flags)
{
    enum sb_release outcome = sb_slot_release(&handle->bag, index, word, lease_flags);
    if (outcome == SB_RECALLED)
        sb_notify(&handle->run_dir, &handle->join);
    return outcome == SB_NOT_HELD ? -ESTALE : 0;
}

/* An ordinary return, which may be part of a turn. */
static int release_returned(struct slotbag *pool, uint32_t index, uint64_t word)
{
    if (!sb_cells_any(&sb_handle_of(pool)->bag))
        return release(sb_handle_of(pool), index, word, 0);
    if (sb_turn_return(pool, index, word))
        return 0;
    int rc = release(sb_handle_of(pool), index, word, 0);
    sb_turn_note_hand_off(pool);
    return rc;
}

void sb_put_back(struct slotbag *pool, struct sb_grant grant)
{
    struct sb_handle *handle = sb_handle_of(pool);
    if (handle->traits->has_connections)
        sb_connection_put_back(pool, grant);
    if (sb_rules(&handle->bag) & SB_RULES_REVOCABLE)
        sb_value_drop(handle, grant.index, grant.word);
    if (sb_word_is_message(grant.word))
        sb_put_back_message(pool, grant, false);
    else
        release(handle, grant.index, grant.word,
                grant.lease_flags | sb_pages_flags(handle, grant.index));
}

/* Relaxed: only the slot's holder writes these, and the word's release publishes them. */
static bool count_use(const struct sb_bag *bag, uint32_t index, uint32_t rules)
{
    struct sb_header *header = sb_header(bag);
    struct sb_slot *slot = sb_slot_at(bag, index);
    if (rules & SB_RULES_FIFO)
        atomic_store_explicit(
            &slot->order,
            (uint32_t)atomic_fetch_add_explicit(&header->next_ticket, 1, memory_order_relaxed),
            memory_order_relaxed);
    /* But a new daemon may mark a connection's last use at any time, so this one is a CAS. */
    uint32_t uses = atomic_load(&slot->uses);
    if (uses == SB_LAST_USE || !(rules & SB_RULES_COUNT_USES))
        return uses == SB_LAST_USE;
    return !atomic_compare_exchange_strong(&slot->uses, &uses, uses + 1) ||
           uses + 1 >= atomic_load(&header->max_uses);
}

/* `in_use` says that the holder never said that it had finished with the slot. */
static int end(struct slotbag *pool, uint32_t index, uint64_t granted, enum sb_lease_end ending,
               bool in_use)
{
    struct sb_handle *handle = sb_handle_of(pool);
    const struct sb_bag *bag = &handle->bag;
    uint32_t rules = sb_rules(bag);
    uint64_t lease_flags = ending == SB_END_HOLDER_DIED ? SB_OWNER_DIED : 0;
    if (sb_bias_of(pool, index))
        sb_bias_give_up(pool);
    if (!(rules & SB_RULES_SLOW) && !in_use)
        return release_returned(pool, index, granted);

    uint64_t leaving = sb_slot_begin_leaving(bag, index, granted);
    bool broken = ending != SB_END_RETURNED && rules & SB_RULES_REPLACE;
    bool worn_out = leaving && count_use(bag, index, rules);
    if (handle->traits->has_connections)
        sb_connection_put(pool, index, granted, leaving && (broken || worn_out));
    if (rules & SB_RULES_REVOCABLE)
        sb_value_drop(handle, index, granted);
    if (!leaving)
        return -ESTALE;
    if (handle->traits->has_buffers && in_use) {
        sb_pages_mark_stale(bag, index);
        lease_flags |= SB_CHECK_PAGES;
    }
    if (handle->traits->has_buffers && (ending == SB_END_DISCARDED || rules & SB_RULES_WIPE))
        memset(sb_slot_data(pool, index), 0, pool->size);
    if (!broken && !worn_out && !(rules & SB_RULES_TO_DAEMON))
        return in_use ? release(handle, index, leaving,
                                ending == SB_END_DISCARDED ? SB_FRESH : lease_flags)
                      : release_returned(pool, index, leaving);

    enum sb_lease_end why = ending == SB_END_DISCARDED ? SB_END_DISCARDED
                            : ending == SB_END_UNFIT   ? SB_END_UNFIT
                            : worn_out                 ? SB_END_WORN_OUT
                                                       : SB_END_RETURNED;
    if (!sb_slot_release_to_daemon(bag, index, leaving, lease_flags, why))
        return -ESTALE;
    sb_notify(&handle->run_dir, &handle->join);
    return 0;
}

/* For a buffer that we hold without a lease, so that nothing has seen to its pages. */
static void return_unleased(struct slotbag *pool, struct sb_grant buffer)
{
    end(pool, buffer.index, buffer.word, SB_END_RETURNED,
        sb_pages_flags(sb_handle_of(pool), buffer.index));
}

int sb_end_reference(struct slotbag *pool, struct sb_grant reference)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_grant buffer;
    bool was_held = sb_reference_give_up(bag, reference.index, reference.word);
    if (sb_references_take_buffer(bag, sb_buffer_index(bag, reference.index), pool->member,
                                  &buffer))
        return_unleased(pool, buffer);
    return was_held ? 0 : -ESTALE;
}

/* I/O that a holder began may go on, so the buffer's next holder gives it new pages. */
static void mark_stale_if_held(const struct sb_bag *bag, struct sb_grant held)
{
    if (sb_slot_is_held(bag, held.index, held.word))
        sb_pages_mark_stale(bag, sb_buffer_index(bag, held.index));
}

__attribute__((always_inline)) static inline int
end_held(struct slotbag *pool, struct sb_grant held, enum sb_lease_end ending)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    uint32_t queue = sb_word_is_message(held.word)
                         ? sb_message_info_of(bag, held.index, held.word).queue
                         : SB_NONE;
    bool is_reference = sb_is_reference(bag, held.index);
    if (is_reference && ending != SB_END_RETURNED)
        mark_stale_if_held(bag, held);
    int rc = is_reference ? sb_end_reference(pool, held)
                          : end(pool, held.index, held.word, ending, ending != SB_END_RETURNED);
    if (rc == 0)
        sb_stream_note_consumed(bag, queue);
    return rc;
}

int sb_end_lease(struct slotbag *pool, uint32_t index, uint64_t granted, enum sb_lease_end ending)
{
    struct sb_grant held = {.word = granted, .index = index};
    if (sb_is_reference_lease(granted))
        held = sb_reference_of_lease(&sb_handle_of(pool)->bag, held, pool->member);
    return end_held(pool, held, ending);
}

int sb_put_back_message(struct slotbag *pool, struct sb_grant held, bool failed)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (!sb_begin_sending(bag, held.index, held.word))
        return -ESTALE;
    uint64_t leaving = sb_word_sending(held.word);
    uint32_t queue = sb_message_info_of(bag, held.index, leaving).queue;
    if (failed)
        sb_pages_mark_stale(bag, sb_buffer_index(bag, held.index));
    if (!sb_queue_put_back(bag, held.index, leaving, failed)) {
        sb_slot_move(bag, held.index, leaving, held.word);
        return end_held(pool, held, SB_END_DISCARDED);
    }
    sb_stream_note_consumed(bag, queue); /* it may be a dead letter now */
    return 0;
}

int sb_remove_oldest(struct slotbag *pool, uint32_t queue, uint32_t keep)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    /* First, since the slot may have to be wiped, and a failure afterwards could not be undone. */
    int rc = sb_cover_slot(pool, sb_slot_count(bag) - 1);
    struct sb_grant removed;
    if (rc < 0 || !sb_queue_remove(bag, queue, keep, pool->member, &removed))
        return rc;
    if (sb_is_reference(bag, removed.index))
        sb_end_reference(pool, removed);
    else
        return_unleased(pool, removed);
    return 1;
}

void sb_end_all_leases(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(bag, walk.index);
        struct sb_grant held = {.word = word.lease, .index = walk.index};
        if (word.state != SB_HELD || word.owner != pool->member)
            continue;
        if (word.is_exported)
            sb_export_orphan(bag, walk.index, word.lease);
        else if (word.is_message)
            sb_put_back_message(pool, held, true);
        else
            end_held(pool, held, SB_END_DISCARDED);
    }
}

void sb_end_with_thread(struct slotbag *pool, const struct slotbag_lease *lease)
{
    bool discard = sb_handle_of(pool)->traits->discard_at_thread_end;
    if (sb_lease_is_ours(pool, lease))
        end(pool, lease->index, lease->private_words[SB_LEASE_WORD],
            discard ? SB_END_DISCARDED : SB_END_RETURNED, true);
}
