/* Receiving from a pool's queues, and what can be done with a queue or a received message. */
#include "client/lib/acquire.h"
#include "client/lib/ending.h"
#include "client/lib/lines.h"
#include "client/lib/membership.h"
#include "shm/fan_out.h"
#include "shm/stream.h"

/* With nobody in line there is no turn to respect, so a scan would only read the ring twice. */
static bool claim_if_no_waiters(struct slotbag *pool, uint32_t queue, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    return !atomic_load(&sb_header(bag)->closed) && !sb_cells_any(bag) &&
           sb_queue_claim(bag, queue, pool->member, grant);
}

int sb_recv(struct slotbag *pool, int queue, int timeout_ms, struct slotbag_lease *lease,
            const struct sb_interrupt *interrupt)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_recv: the pool or the lease is NULL");
    int rc = sb_check_queue(pool, queue);
    if (rc == 0)
        rc = sb_check_borrow(pool, 1, timeout_ms);
    if (rc < 0)
        return rc;
    struct sb_grant grant;
    return claim_if_no_waiters(pool, (uint32_t)(queue & ~SB_AWAIT_ALL), &grant)
               ? sb_accept_grant(pool, grant, timeout_ms, lease)
               : sb_acquire(pool, 1, (uint32_t)queue, timeout_ms, lease, interrupt);
}

SB_EXPORT int slotbag_recv(struct slotbag *pool, int queue, int timeout_ms,
                           struct slotbag_lease *lease)
{
    return sb_recv(pool, queue, timeout_ms, lease, NULL);
}

bool sb_lease_is_message(const struct slotbag_lease *lease)
{
    return sb_lease_word_is_message(lease->private_words[SB_LEASE_WORD]);
}

SB_EXPORT int slotbag_message_of(struct slotbag *pool, const struct slotbag_lease *lease,
                                 struct slotbag_message *message)
{
    if (!message || message->size < sizeof(*message))
        return sb_fail(&sb_last_error, -EINVAL,
                       "message->size must be sizeof(struct slotbag_message)");
    int rc = slotbag_check(pool, lease);
    if (rc < 0)
        return rc;
    struct sb_grant grant = sb_held_by(pool, lease);
    struct sb_message_info info = {.length = pool->size};
    if (sb_word_is_message(grant.word))
        info = sb_message_info_of(&sb_handle_of(pool)->bag, grant.index, grant.word);
    const struct sb_user_header *header = info.user_header;
    *message = (struct slotbag_message){
        .size = message->size,
        .length = info.length < pool->size ? info.length : pool->size,
        .header = header && header->size ? header->bytes : NULL,
        .header_size = header ? sb_min(header->size, sizeof(header->bytes)) : 0,
        .format = header && header->format_size ? header->format : NULL};
    return 0;
}

SB_EXPORT int slotbag_put_back(struct slotbag *pool, struct slotbag_lease *lease, unsigned flags)
{
    if (flags & ~SLOTBAG_FAILED)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_put_back: this library lacks those flags");
    int rc = slotbag_check(pool, lease);
    if (rc < 0)
        return rc;
    if (!sb_lease_is_message(lease))
        return sb_fail(
            &sb_last_error, -EINVAL,
            "pool '%s': this lease was not received from a queue, so it cannot be put back",
            sb_handle_of(pool)->join.name);
    return sb_put_back_message(pool, sb_held_by(pool, lease), flags & SLOTBAG_FAILED) < 0
               ? sb_stale(pool, lease)
               : 0;
}

int sb_consume(struct slotbag *pool, struct slotbag_lease *lease)
{
    if (!sb_lease_is_ours(pool, lease))
        return sb_stale(pool, lease);
    if (!sb_lease_is_message(lease))
        return 0;
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_grant grant = sb_held_by(pool, lease);
    uint32_t queue = sb_message_info_of(bag, grant.index, grant.word).queue;
    if (!sb_slot_move(bag, grant.index, grant.word, sb_word_consumed(grant.word)))
        return sb_stale(pool, lease);
    lease->private_words[SB_LEASE_WORD] = sb_word_consumed(lease->private_words[SB_LEASE_WORD]);
    sb_stream_note_consumed(bag, queue);
    return 0;
}

static int check_use(struct slotbag *pool, int queue, int (*check_queue)(struct slotbag *, int))
{
    if (!pool)
        return sb_fail(&sb_last_error, -EINVAL, "the pool is NULL");
    const struct sb_handle *handle = sb_handle_of(pool);
    if (atomic_load(&sb_header(&handle->bag)->closed))
        return sb_fail(&sb_last_error, -ESHUTDOWN, "pool '%s' was destroyed", handle->join.name);
    return queue & SB_AWAIT_ALL ? sb_no_such_queue(pool, queue) : check_queue(pool, queue);
}

static int set_finished(struct slotbag *pool, int queue, bool finished)
{
    int rc = check_use(pool, queue, sb_check_live_queue);
    if (rc == 0)
        sb_stream_set_finished(&sb_handle_of(pool)->bag, (uint32_t)queue, finished);
    return rc;
}

SB_EXPORT int slotbag_finish(struct slotbag *pool, int queue)
{
    return set_finished(pool, queue, true);
}

SB_EXPORT int slotbag_reopen(struct slotbag *pool, int queue)
{
    return set_finished(pool, queue, false);
}

SB_EXPORT int slotbag_depth(struct slotbag *pool, int queue)
{
    int rc = check_use(pool, queue, sb_check_queue);
    return rc < 0 ? rc : (int)sb_queue_depth(&sb_handle_of(pool)->bag, (uint32_t)queue);
}

/* No more than there were, so that a busy sender cannot keep it going. */
SB_EXPORT int slotbag_purge(struct slotbag *pool, int queue)
{
    int depth = slotbag_depth(pool, queue);
    int rc = depth < 0 ? depth : sb_ensure_joined(pool, -1);
    int removed = 0;
    while (rc >= 0 && removed < depth && (rc = sb_remove_oldest(pool, (uint32_t)queue, 0)) > 0)
        removed++;
    if (removed)
        sb_stream_note_consumed(&sb_handle_of(pool)->bag, (uint32_t)queue);
    return rc < 0 ? rc : removed;
}
