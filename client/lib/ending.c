/* The ways in which a lease ends off the fast path, and what the pool's policy adds to each. */
#include <errno.h>
#include <string.h>

#include "client/lib/connections.h"
#include "client/lib/lease.h"
#include "client/lib/pages.h"
#include "client/lib/revocable.h"
#include "shm/queue.h"

static char *buffer_of(struct slotbag *pool, uint32_t index)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    /* A job's keeper is a forked child, and has only what is inherited. */
    uintptr_t data =
        pool->key ? pool->data : (uintptr_t)handle->data_maps[handle->data_map_count - 1].address;
    return (char *)data + index * handle->shape.stride;
}

static int release(struct sb_handle *handle, uint32_t index, uint64_t word, uint64_t lease_flags)
{
    enum sb_release outcome = sb_slot_release(&handle->bag, index, word, lease_flags);
    if (outcome == SB_RECALLED)
        sb_notify(&handle->run_dir, &handle->join);
    return outcome == SB_NOT_HELD ? -ESTALE : 0;
}

void sb_put_back(struct slotbag *pool, struct sb_grant grant)
{
    struct sb_handle *handle = sb_handle_of(pool);
    if (handle->shape.kind == SB_CONNECTION_POOL)
        sb_connection_put(pool, grant.index, grant.word, false);
    if (sb_rules(&handle->bag) & SB_RULES_REVOCABLE)
        sb_value_drop(handle, grant.index, grant.word);
    if (grant.word & SB_MESSAGE)
        sb_queue_put_back(&handle->bag, grant);
    else
        release(handle, grant.index, grant.word,
                grant.lease_flags | sb_pages_news(handle, grant.index));
}

/* Relaxed: only the slot's holder writes these, and the word's release publishes them. */
static bool count_use(const struct sb_bag *bag, uint32_t index, uint32_t policy)
{
    struct sb_header *header = sb_header(bag);
    struct sb_slot *slot = sb_slot_at(bag, index);
    if (policy & SB_RULES_FIFO)
        atomic_store_explicit(
            &slot->order,
            (uint32_t)atomic_fetch_add_explicit(&header->next_ticket, 1, memory_order_relaxed),
            memory_order_relaxed);
    /* But a new daemon may mark a connection's last use at any time, so this one is a CAS. */
    uint32_t uses = atomic_load(&slot->uses);
    if (uses == SB_LAST_USE || !(policy & SB_RULES_COUNT_USES))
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
    uint32_t policy = sb_rules(bag);
    uint64_t lease_flags = ending == SB_END_HOLDER_DIED ? SB_OWNER_DIED : 0;
    if (!(policy & SB_RULES_SLOW) && !in_use)
        return release(handle, index, granted, lease_flags);

    uint64_t leaving = sb_slot_begin_leaving(bag, index, granted);
    bool broken = ending != SB_END_RETURNED && policy & SB_RULES_REPLACE;
    bool worn_out = leaving && count_use(bag, index, policy);
    if (handle->shape.kind == SB_CONNECTION_POOL)
        sb_connection_put(pool, index, granted, leaving && (broken || worn_out));
    if (policy & SB_RULES_REVOCABLE)
        sb_value_drop(handle, index, granted);
    if (!leaving)
        return -ESTALE;
    if (handle->shape.size && in_use) {
        sb_pages_mark_stale(bag, index);
        lease_flags |= SB_CHECK_PAGES;
    }
    if (handle->shape.size && (ending == SB_END_DISCARDED || policy & SB_RULES_WIPE))
        memset(buffer_of(pool, index), 0, handle->shape.size);
    if (!broken && !worn_out && !(policy & SB_RULES_HAND_IN))
        return release(handle, index, leaving, ending == SB_END_DISCARDED ? SB_FRESH : lease_flags);

    enum sb_lease_end why = ending == SB_END_DISCARDED ? SB_END_DISCARDED
                            : ending == SB_END_UNFIT   ? SB_END_UNFIT
                            : worn_out                 ? SB_END_WORN_OUT
                                                       : SB_END_RETURNED;
    if (!sb_slot_hand_in(bag, index, leaving, lease_flags, why))
        return -ESTALE;
    sb_notify(&handle->run_dir, &handle->join);
    return 0;
}

int sb_end_lease(struct slotbag *pool, uint32_t index, uint64_t granted, enum sb_lease_end ending)
{
    return end(pool, index, granted, ending, ending != SB_END_RETURNED);
}

void sb_end_with_thread(struct slotbag *pool, const struct slotbag_lease *lease)
{
    bool discard = sb_kind_traits(sb_handle_of(pool)->shape.kind)->discard_at_thread_end;
    if (sb_lease_is_ours(pool, lease))
        end(pool, lease->index, lease->private_words[SB_LEASE_WORD],
            discard ? SB_END_DISCARDED : SB_END_RETURNED, true);
}

int sb_give_up(struct slotbag *pool, struct slotbag_lease *lease)
{
    uint64_t granted = lease->private_words[SB_LEASE_WORD];
    if (!(granted & SB_MESSAGE) || !sb_lease_is_ours(pool, lease))
        return lease->fd >= 0 ? slotbag_discard(pool, lease) : slotbag_return(pool, lease);
    struct sb_call call = sb_member_call(pool, SB_OP_REJECT);
    call.request.index = lease->index;
    call.request.generation = (uint32_t)sb_word_generation(granted);
    return sb_call(&call, &(struct sb_answer){0}, &sb_last_error);
}
