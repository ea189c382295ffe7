/* Creating, changing and destroying a pool, and reading its counts. */
#include <string.h>

#include "client/lib/handle.h"
#include "shm/bag_ops.h"
#include "shm/cell.h"
#include "shm/deadline.h"

static int read_settings(const char *name, const char *const pairs[], struct sb_settings *settings)
{
    int rc = sb_check_name(name, &sb_last_error);
    for (size_t i = 0; rc == 0 && pairs && pairs[i]; i++)
        rc = sb_settings_put_pair(settings, pairs[i], &sb_last_error);
    return rc;
}

SB_EXPORT int slotbag_create(const char *name, const char *const settings[])
{
    SB_AUTO_SETTINGS struct sb_settings parsed = {0};
    int rc = read_settings(name, settings, &parsed);
    if (rc == 0)
        rc = sb_settings_finish(&parsed, &sb_last_error);
    struct sb_call call;
    if (rc == 0)
        rc = sb_call_creating(&call, SB_OP_CREATE, name, &parsed, &sb_last_error);
    struct sb_answer answer;
    if (rc == 0)
        rc = sb_call(&call, &answer, &sb_last_error);
    *sb_thread_warning() = rc == 0 ? answer.reply.message : (struct sb_error){""};
    return rc;
}

int sb_prepare_set(struct sb_call *call, const struct sb_settings *settings, struct sb_error *error)
{
    if (!sb_settings_any(settings))
        return sb_fail(error, -EINVAL, "there is nothing to set");
    call->request.op = SB_OP_SET;
    call->settings = settings;
    return 0;
}

SB_EXPORT int slotbag_set(const char *name, const char *const settings[])
{
    SB_AUTO_SETTINGS struct sb_settings parsed = {0};
    struct sb_call call;
    int rc = read_settings(name, settings, &parsed);
    if (rc == 0)
        rc = sb_call_existing(&call, SB_OP_SET, name, &sb_last_error);
    if (rc == 0)
        rc = sb_prepare_set(&call, &parsed, &sb_last_error);
    return rc < 0 ? rc : sb_call(&call, &(struct sb_answer){0}, &sb_last_error);
}

void sb_prepare_destroy(struct sb_call *call, bool force)
{
    call->request.op = SB_OP_DESTROY;
    call->request.flags = force ? SB_REQUEST_FORCE : 0;
    call->timeout_ms = SB_DESTROY_TIMEOUT_MS;
    call->interactive = true; /* that time is for tokens, and not for a daemon that is down */
}

SB_EXPORT int slotbag_destroy(const char *name, unsigned flags)
{
    if (flags & ~SLOTBAG_FORCE)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_destroy: flags that this library lacks");
    struct sb_call call;
    int rc = sb_call_existing(&call, SB_OP_DESTROY, name, &sb_last_error);
    if (rc < 0)
        return rc;
    sb_prepare_destroy(&call, flags & SLOTBAG_FORCE);
    return sb_call(&call, &(struct sb_answer){0}, &sb_last_error);
}

struct sb_call sb_call_about(struct slotbag *pool, enum sb_op op)
{
    return sb_member_call(pool, op);
}

const struct sb_membership *sb_membership_of(struct slotbag *pool)
{
    return &sb_handle_of(pool)->first_join;
}

static uint32_t count_set_aside(const struct sb_bag *bag)
{
    uint32_t count = 0;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        count += word.state == SB_OFFERED && sb_cell_need(bag, word.owner) > 1;
    }
    return count;
}

static struct slotbag_counts count(const struct sb_bag *bag)
{
    const struct sb_header *header = sb_header(bag);
    struct sb_usage usage = sb_count_usage(bag);
    struct slotbag_counts counts = {.slots = header->slot_limit,
                                    .held = usage.held,
                                    .queued = usage.queued,
                                    .set_aside = usage.waiting ? count_set_aside(bag) : 0,
                                    .waiting = usage.waiting,
                                    .paused = header->paused != 0,
                                    .waits = header->counters.waits,
                                    .timeouts = header->counters.timeouts,
                                    .reclaimed = header->counters.reclaimed};
    uint32_t working = header->working_limit;
    bool lends_nothing =
        counts.paused || header->nothing_works || sb_deadline_has_passed(bag, SB_STOP_LENDING);
    uint32_t usable = lends_nothing ? 0 : working ? working : counts.slots;
    counts.free = usable - sb_min(usable, counts.held + counts.queued + counts.set_aside);
    return counts;
}

SB_EXPORT int slotbag_counts(struct slotbag *pool, struct slotbag_counts *counts)
{
    if (!pool || !counts || counts->size <= sizeof(counts->size) || counts->size > SB_BLOCK)
        return sb_fail(&sb_last_error, -EINVAL,
                       "slotbag_counts needs a pool, and counts->size must be sizeof(*counts)");
    const struct sb_handle *handle = sb_handle_of(pool);
    if (atomic_load(&sb_header(&handle->bag)->closed))
        return sb_fail(&sb_last_error, -ESHUTDOWN, "pool '%s' was destroyed", handle->join.name);
    struct slotbag_counts known = count(&handle->bag);
    size_t room = counts->size;
    known.size = room;
    memset(counts, 0, room);
    memcpy(counts, &known, room < sizeof(known) ? room : sizeof(known));
    return 0;
}
