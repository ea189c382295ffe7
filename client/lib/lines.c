#include "client/lib/lines.h"

#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "shm/queue.h"
#include "shm/room.h"
#include "shm/stream.h"

static int find_queue(const struct sb_bag *bag, const char *name, size_t length)
{
    for (uint32_t queue = 0; queue < bag->queue_count && length < SB_QUEUE_NAME_SIZE; queue++)
        if (!strncmp(bag->queues[queue].name, name, length) && !bag->queues[queue].name[length])
            return (int)queue;
    return -ENOENT;
}

SB_EXPORT int slotbag_queue(struct slotbag *pool, const char *name)
{
    if (!pool || !name)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_queue: the pool or the name is NULL");
    const struct sb_handle *handle = sb_handle_of(pool);
    int queue = find_queue(&handle->bag, name, strlen(name));
    if (queue >= 0)
        return queue;
    const char *suffix = strrchr(name, '.');
    if (suffix && !strcmp(suffix, SB_DEAD_SUFFIX) &&
        (queue = find_queue(&handle->bag, name, (size_t)(suffix - name))) >= 0)
        return queue + (int)SB_DEAD_LETTERS;
    sb_fail(&sb_last_error, 0, "pool '%s' has no queue '%.64s'%s", handle->join.name, name,
            handle->bag.queue_count ? "" : "; it was created without the setting `queues`");
    for (uint32_t each = 0; each < handle->bag.queue_count; each++)
        sb_fail(&sb_last_error, 0, "%s%s %.63s", sb_last_error.text, each ? "," : "; it has",
                handle->bag.queues[each].name);
    return -ENOENT;
}

int sb_no_such_queue(struct slotbag *pool, int queue)
{
    return sb_fail(&sb_last_error, -EINVAL, "pool '%s' has no queue number %d",
                   sb_handle_of(pool)->join.name, queue);
}

int sb_check_live_queue(struct slotbag *pool, int queue)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if ((uint32_t)queue < handle->bag.queue_count)
        return 0;
    if (!sb_has_queue(&handle->bag, (uint32_t)queue))
        return sb_no_such_queue(pool, queue);
    return sb_fail(&sb_last_error, -EINVAL,
                   "pool '%s': '%.63s" SB_DEAD_SUFFIX
                   "' holds dead letters, which can only be received, counted or purged",
                   handle->join.name, handle->bag.queues[(uint32_t)queue % SB_MAX_QUEUES].name);
}

SB_THREAD_LOCAL uint32_t sb_own_thread_number;

uint32_t sb_number_thread(void)
{
    static _Atomic uint32_t threads;
    return sb_own_thread_number = threads++ % (SB_THREAD_NUMBERS - 1) + 1;
}

int sb_explain_line(struct slotbag *pool, uint32_t line, int rc, int timeout_ms)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    bool is_sending = line >= SB_ROOM;
    char what[96] = "";
    if (rc == -EPIPE)
        snprintf(what, sizeof(what), "%s",
                 is_sending ? "it has finished, and takes no more messages until it is reopened"
                            : "the stream has ended");
    else if (rc == -EINTR)
        snprintf(what, sizeof(what), "a signal ended the wait");
    else if (rc == -ETIMEDOUT)
        snprintf(what, sizeof(what), "timed out after %d ms", timeout_ms);
    else if (rc == -EAGAIN)
        snprintf(what, sizeof(what), "%s", is_sending ? "no room yet" : "no message yet");
    else
        return rc;
    char bound[48] = "";
    uint32_t most = sb_room_bound(&handle->bag, line);
    if (is_sending && rc != -EPIPE)
        snprintf(bound, sizeof(bound), " (its %s is %u)",
                 most == sb_max_depth(&handle->bag, line) ? "max_depth" : "capacity", most);
    return sb_fail(&sb_last_error, rc, "pool '%s', queue '%.63s%s': %s%s", handle->join.name,
                   handle->bag.queues[line % SB_MAX_QUEUES].name,
                   !is_sending && line >= SB_DEAD_LETTERS ? SB_DEAD_SUFFIX : "", what, bound);
}

struct sb_queued_text sb_describe_queued(struct slotbag *pool, uint32_t queued)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_queued_text said = {""};
    uint32_t dead = 0;
    uint32_t first = SB_NONE;
    for (uint32_t queue = bag->queue_count; queue-- > 0;) {
        uint32_t depth = sb_queue_depth(bag, queue + SB_DEAD_LETTERS);
        first = depth ? queue : first;
        dead += depth;
    }
    if (dead)
        snprintf(said.text, sizeof(said.text),
                 "%u queued, with %u dead letter%s to receive or purge, as in '%.63s" SB_DEAD_SUFFIX
                 "', ",
                 queued, dead, sb_plural(dead), bag->queues[first].name);
    else if (queued)
        snprintf(said.text, sizeof(said.text), "%u queued, ", queued);
    return said;
}
