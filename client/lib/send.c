/* Sending a buffer to one queue or to several. */
#include <string.h>

#include "client/lib/acquire.h"
#include "client/lib/arguments.h"
#include "client/lib/bias.h"
#include "client/lib/ending.h"
#include "client/lib/lines.h"
#include "common/clock.h"
#include "shm/fan_out.h"
#include "shm/room.h"
#include "shm/stream.h"

_Static_assert(sizeof(((struct sb_user_header *)0)->bytes) == SLOTBAG_HEADER_MAX &&
                   sizeof(((struct sb_user_header *)0)->format) == SLOTBAG_FORMAT_MAX + 1,
               "the public limits");

struct send {
    struct slotbag *pool;
    struct slotbag_lease *lease;
    const uint32_t *queues;
    uint32_t count;
    int timeout_ms;
    const struct sb_interrupt *interrupt;
    uint32_t needs_room; /* these two have a bit for each queue */
    uint32_t has_room;
};

static SB_THREAD_LOCAL struct slotbag *has_waited_in;

void sb_send_has_waited(struct slotbag *pool)
{
    has_waited_in = pool;
}

static void give_back_room(struct send *send)
{
    for (; send->has_room; send->has_room &= send->has_room - 1)
        sb_room_give_back(&sb_handle_of(send->pool)->bag, (uint32_t)__builtin_ctz(send->has_room));
}

/* Gives a queue that has no room for it, or SB_NONE. A newcomer does not pass an overdue sender. */
static uint32_t take_room_now(struct send *send)
{
    const struct sb_bag *bag = &sb_handle_of(send->pool)->bag;
    bool is_newcomer = !send->has_room && has_waited_in != send->pool;
    if (has_waited_in == send->pool)
        has_waited_in = NULL;
    for (uint32_t i = 0; i < send->count; i++) {
        uint32_t queue = send->queues[i];
        if (!(send->needs_room & ~send->has_room & 1u << queue))
            continue;
        if ((is_newcomer && sb_next_receiver(bag, queue + SB_ROOM, SB_NONE).overdue) ||
            !sb_room_take(bag, queue))
            return queue;
        send->has_room |= 1u << queue;
    }
    return SB_NONE;
}

/* It keeps no room in one queue while it waits for another, so senders cannot deadlock. */
__attribute__((noinline)) static int take_room(struct send *send, struct sb_grant grant)
{
    if (!sb_slot_is_held(&sb_handle_of(send->pool)->bag, grant.index, grant.word))
        return sb_stale(send->pool, send->lease);
    uint32_t full = take_room_now(send);
    int64_t began_ns = full != SB_NONE && send->timeout_ms > 0 ? sb_now_ns() : 0;
    for (int left_ms = send->timeout_ms; full != SB_NONE;) {
        give_back_room(send);
        int rc = sb_acquire(send->pool, 1, full + SB_ROOM, left_ms, send->lease, send->interrupt);
        if (rc < 0)
            return rc;
        send->has_room = 1u << full;
        full = take_room_now(send);
        if (began_ns && (left_ms = send->timeout_ms - (int)((sb_now_ns() - began_ns) / SB_MS)) < 1)
            left_ms = 1;
    }
    return 0;
}

/* After the send, so that a death in between loses no message without its replacement. */
static void replace_oldest(struct slotbag *pool, uint32_t queue)
{
    struct sb_queue_state *state = sb_queue_state_of(&sb_handle_of(pool)->bag, queue);
    uint32_t keep = atomic_load(&state->keep_latest);
    while (keep && sb_queue_depth(&sb_handle_of(pool)->bag, queue) > keep &&
           sb_remove_oldest(pool, queue, keep) > 0)
        sb_count(&state->replaced);
}

__attribute__((cold)) static int fail_send(struct send *send, struct sb_grant grant, int rc)
{
    const struct sb_handle *handle = sb_handle_of(send->pool);
    give_back_room(send);
    uint32_t finished = send->queues[0]; /* in case it has been reopened since */
    for (uint32_t i = 0; i < send->count; i++) {
        sb_stream_note_consumed(&handle->bag, send->queues[i]); /* its end may have waited for us */
        if (sb_queue_refuses(&handle->bag, send->queues[i], grant.index, grant.word))
            finished = send->queues[i];
    }
    if (rc == -EPIPE)
        return sb_explain_line(send->pool, finished + SB_ROOM, rc, 0);
    if (rc == -ESTALE)
        return sb_stale(send->pool, send->lease);
    if (rc == -EMLINK)
        return sb_fail(&sb_last_error, rc,
                       "pool '%s': one buffer can be queued or held at most %u times at once",
                       handle->join.name, handle->bag.references.per_buffer ?: 1);
    return sb_fail(&sb_last_error, rc, "pool '%s': its file system has no room for this message",
                   handle->join.name);
}

static int fan_out(const struct send *send, struct sb_grant grant,
                   const struct sb_message_info *info)
{
    const struct sb_bag *bag = &sb_handle_of(send->pool)->bag;
    int rc = sb_fan_out(bag, &grant, send->queues, send->count, info);
    if (rc == 0 && sb_is_reference(bag, grant.index))
        sb_end_reference(send->pool, grant); /* the daemon may have done so first */
    return rc;
}

/* Without `info->user_header`, `keeps_header` passes on the one that the lease came with. */
__attribute__((always_inline)) static inline int
send_lease(struct send *send, struct sb_message_info *info, bool keeps_header)
{
    struct slotbag *pool = send->pool;
    const struct sb_handle *handle = sb_handle_of(pool);
    const struct sb_bag *bag = &handle->bag;
    if (!sb_lease_is_ours(pool, send->lease))
        return sb_stale(pool, send->lease);
    if (info->length > pool->size)
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s': cannot send %zu bytes in a buffer of %zu", handle->join.name,
                       (size_t)info->length, pool->size);
    if (atomic_load(&sb_header(bag)->closed))
        return sb_fail(&sb_last_error, -ESHUTDOWN, "pool '%s' was destroyed", handle->join.name);
    struct sb_grant grant = sb_held_by(pool, send->lease);
    struct sb_message_info came = {.length = pool->size, .queue = SB_NONE};
    if (sb_word_is_message(grant.word))
        came = sb_message_info_of(bag, grant.index, grant.word);
    /* What lies beyond is an older message's. */
    if (sb_is_reference(bag, grant.index) && info->length > came.length)
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s': cannot send %zu bytes of a read-only message of %zu",
                       handle->join.name, (size_t)info->length, (size_t)came.length);
    if (keeps_header)
        info->user_header = came.user_header;
    for (uint32_t i = 0; i < send->count; i++) {
        uint32_t queue = send->queues[i];
        /* The send asks again, but by then a receiver could see the end go away for a moment. */
        if (sb_queue_refuses(bag, queue, grant.index, grant.word))
            return sb_explain_line(pool, queue + SB_ROOM, -EPIPE, 0);
        if (sb_needs_room(bag, grant.index, queue) &&
            !sb_queue_owns(bag, queue, grant.index, grant.word))
            send->needs_room |= 1u << queue;
    }
    int rc = 0;
    if (send->needs_room && (rc = take_room(send, grant)) < 0)
        return rc;
    if (sb_bias_of(pool, send->lease->index))
        sb_bias_give_up(pool);
    info->queue = send->queues[0];
    rc = send->count == 1 ? sb_queue_send(bag, grant.index, grant.word, info)
                          : fan_out(send, grant, info);
    if (rc < 0)
        return fail_send(send, grant, rc);
    sb_stream_note_consumed(bag, came.queue);
    for (uint32_t i = 0; i < send->count; i++)
        replace_oldest(pool, send->queues[i]);
    return 0;
}

SB_EXPORT int slotbag_send(struct slotbag *pool, struct slotbag_lease *lease, int queue,
                           size_t length)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_send: the pool or the lease is NULL");
    if (sb_check_live_queue(pool, queue) < 0)
        return -EINVAL;
    struct send send = {pool, lease, &(uint32_t){(uint32_t)queue}, 1, .timeout_ms = -1};
    return send_lease(&send, &(struct sb_message_info){.length = length}, true);
}

static int check_queues(struct slotbag *pool, const int queues[], size_t count)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (!count)
        return sb_fail(&sb_last_error, -EINVAL, "pool '%s': a send needs a queue",
                       handle->join.name);
    for (uint32_t i = 0, seen = 0; i < count; seen |= 1u << queues[i++]) {
        if (sb_check_live_queue(pool, queues[i]) < 0)
            return -EINVAL;
        if (seen & 1u << queues[i])
            return sb_fail(&sb_last_error, -EINVAL,
                           "pool '%s': a send names the queue '%.63s' twice", handle->join.name,
                           handle->bag.queues[queues[i]].name);
    }
    return 0;
}

static int read_user_header(const struct slotbag_message *message, struct sb_user_header *header)
{
    size_t format_size = message->format ? strnlen(message->format, sizeof(header->format)) + 1 : 0;
    if (message->header_size && !message->header)
        return sb_fail(&sb_last_error, -EINVAL, "message->header is NULL, but its size is not 0");
    if (message->header_size > sizeof(header->bytes))
        return sb_fail(&sb_last_error, -EINVAL,
                       "a header may have up to %d bytes; this one has %zu", SLOTBAG_HEADER_MAX,
                       message->header_size);
    if (format_size > sizeof(header->format))
        return sb_fail(&sb_last_error, -EINVAL,
                       "a format may have up to %d bytes; this one has more", SLOTBAG_FORMAT_MAX);
    header->size = (uint32_t)message->header_size;
    header->format_size = (uint32_t)format_size;
    if (message->header_size)
        memcpy(header->bytes, message->header, message->header_size);
    if (format_size)
        memcpy(header->format, message->format, format_size);
    return 0;
}

int sb_send_message(struct slotbag *pool, struct slotbag_lease *lease, const int queues[],
                    size_t count, const struct slotbag_message *message, int timeout_ms,
                    const struct sb_interrupt *interrupt)
{
    if (!pool || !lease || !queues || !message)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_send_message: an argument is NULL");
    struct slotbag_message known;
    struct sb_user_header header;
    int rc = sb_read_sized(&known, sizeof(known), message, "message");
    if (rc < 0 || (rc = check_queues(pool, queues, count)) < 0 ||
        (rc = read_user_header(&known, &header)) < 0 || (rc = sb_check_timeout(timeout_ms)) < 0)
        return rc;
    struct send send = {
        pool, lease, (const uint32_t *)queues, (uint32_t)count, timeout_ms, .interrupt = interrupt};
    struct sb_message_info info = {
        .length = known.length, .user_header = header.size || header.format_size ? &header : NULL};
    return send_lease(&send, &info, false);
}

SB_EXPORT int slotbag_send_message(struct slotbag *pool, struct slotbag_lease *lease,
                                   const int queues[], size_t count,
                                   const struct slotbag_message *message, int timeout_ms)
{
    return sb_send_message(pool, lease, queues, count, message, timeout_ms, NULL);
}

int sb_line_for_room(struct slotbag *pool, const int queues[], size_t count)
{
    if (check_queues(pool, queues, count) < 0)
        return -EINVAL;
    size_t full = 0;
    while (full < count - 1 && sb_room_left(&sb_handle_of(pool)->bag, (uint32_t)queues[full]))
        full++;
    return queues[full] + (int)SB_ROOM;
}
