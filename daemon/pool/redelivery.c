#include "daemon/pool/redelivery.h"

#include <inttypes.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"
#include "common/values.h"
#include "daemon/os/log.h"
#include "shm/export.h"
#include "shm/fan_out.h"
#include "shm/room.h"
#include "shm/spare.h"

struct queue_name queue_name_of(const struct pool *pool, uint32_t queue)
{
    struct queue_name name = {""};
    struct sb_values names = {.rest = pool->settings.text[SB_SET_QUEUES]};
    struct sb_error ignored;
    for (uint32_t at = 0; queue < pool->segment.queue_count && at <= queue; at++)
        if (sb_values_next(&names, &ignored) == 1)
            memcpy(name.text, names.value, sizeof(name.text) - 1);
    return name;
}

static bool free_slot(struct pool *pool, uint32_t index, uint64_t word, uint64_t lease_flags)
{
    const struct sb_bag *bag = &pool->segment.bag;
    if (pool->capacity.lifecycle)
        return sb_slot_release_to_daemon(bag, index, word, lease_flags, SB_END_RETURNED);
    enum sb_release result = sb_slot_release(bag, index, word, lease_flags);
    pool->capacity.is_adjusting |= result == SB_RECALLED;
    return result != SB_NOT_HELD;
}

bool redeliver_or_free(struct pool *pool, uint32_t index, struct sb_word word)
{
    const struct sb_bag *bag = &pool->segment.bag;
    /* A sender's new reference was never lent, and its buffer may have another holder by now. */
    bool was_lent = !sb_is_reference(bag, index) || word.state != SB_LEAVING || word.is_message;
    if (sb_kind_traits(pool->settings.kind)->has_buffers && was_lent)
        sb_pages_mark_stale(bag, sb_buffer_index(bag, index)); /* the word's release publishes it */
    if (word.is_message && sb_queue_put_back(bag, index, word.lease, true))
        return true;
    if (!sb_is_reference(bag, index))
        return free_slot(pool, index, word.lease, SB_OWNER_DIED);
    return sb_reference_complete(bag, index) || sb_reference_give_up(bag, index, word.lease);
}

/* Nobody could write to it, so its next holder is told of no death. That holder also wipes it. */
static void free_fanned_out(struct pool *pool, uint32_t index, uint64_t taken_back)
{
    const struct sb_bag *bag = &pool->segment.bag;
    if (pool->settings.number[SB_SET_WIPE])
        sb_pages_mark_stale(bag, index);
    free_slot(pool, index, taken_back,
              sb_pages_of(bag, index) == SB_PAGES_READY ? 0 : SB_CHECK_PAGES);
    capacity_notify(&pool->capacity);
}

static void free_unreferenced_buffers(struct pool *pool, const struct sb_bag *bag)
{
    if (sb_reference_end(bag) == sb_reference_first(bag))
        return;
    sb_references_complete(bag);
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        sb_references_take_buffer(bag, index, SB_NONE, &(struct sb_grant){0});
        struct sb_word word = sb_read_word(bag, index);
        if (word.state == SB_QUEUED && word.owner == SB_TAKEN_BACK)
            free_fanned_out(pool, index, word.lease);
    }
}

/* Members put failed messages back by themselves, so the log follows the counts. */
static void log_failures(const struct pool *pool, const struct sb_bag *bag, uint32_t queue)
{
    struct sb_queue_state *state = sb_queue_state_of(bag, queue);
    uint64_t total = atomic_load(&state->dead_lettered) + atomic_load(&bag->queues[queue].dropped);
    uint64_t count = total - atomic_exchange(&state->logged, total);
    if (!count)
        return;
    struct queue_name name = queue_name_of(pool, queue);
    bool drops = pool->settings.number[SB_SET_DEAD_LETTERS] == SB_DROP_DEAD_LETTERS;
    uint64_t tries = pool->settings.number[SB_SET_REDELIVER] + 1;
    log_line(
        "pool %s: %s %" PRIu64 " message%s from queue %s%s%s%s after %" PRIu64 " failed receive%s",
        pool->name, drops ? "dropped" : "moved", count, sb_plural(count), name.text,
        drops ? "" : " to ", drops ? "" : name.text, drops ? "" : ".dead", tries, sb_plural(tries));
}

void queues_log_contents(struct pool *pool)
{
    for (uint32_t queue = 0; queue < pool->segment.queue_count; queue++) {
        uint32_t messages = sb_queue_depth(pool_bag(pool), queue);
        uint32_t dead = sb_queue_depth(pool_bag(pool), queue + SB_DEAD_LETTERS);
        if (messages || dead)
            log_line("pool %s: threw away %u message%s and %u dead letter%s of queue %s",
                     pool->name, messages, sb_plural(messages), dead, sb_plural(dead),
                     queue_name_of(pool, queue).text);
    }
}

void queues_mend(struct pool *pool)
{
    if (!pool_is_open(pool) || !pool->segment.queue_count)
        return;
    const struct sb_bag *bag = pool_bag(pool);
    free_unreferenced_buffers(pool, bag);
    struct sb_word_walk walk = sb_walk_words(bag);
    SB_AUTO_FREE uint64_t *scratch = calloc(walk.end + 1, sizeof(*scratch));
    if (scratch) /* else the next sweep does it */
        sb_queues_repair(bag, walk, scratch);
}

static bool is_orphaned(struct sb_word word)
{
    return word.state == SB_QUEUED && (word.owner == SB_ORPHANED || word.owner == SB_EXPIRED);
}

static bool expire_ticket(struct pool *pool, uint32_t index)
{
    sb_export_expire(&pool->segment.bag, index);
    struct sb_word word = sb_read_word(&pool->segment.bag, index);
    return is_orphaned(word) && word.owner == SB_EXPIRED && redeliver_or_free(pool, index, word);
}

void ticket_revoke(struct pool *pool, uint32_t index)
{
    struct sb_word word = sb_read_word(pool_bag(pool), index);
    if (word.is_exported)
        sb_export_orphan(pool_bag(pool), index, word.lease);
    if (!expire_ticket(pool, index))
        return;
    log_line("pool %s: took back slot %u, which nobody had taken over, as it may go to another "
             "host",
             pool->name, index);
    capacity_notify(&pool->capacity);
}

/* They expire together, once none has come or gone for the timeout: a slow reader is not a dead
 * one. */
static void expire_tickets(struct pool *pool, const struct sb_bag *bag, int64_t now)
{
    uint64_t sum = 0;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(bag, walk.index);
        sum += is_orphaned(word) ? word.generation * SB_MAX_SLOTS + walk.index : 0;
    }
    int64_t timeout_ns = (int64_t)pool->settings.number[SB_SET_HANDOFF_TIMEOUT];
    age_observe(&pool->sweep.orphans, sum, now);
    pool->sweep.is_due = sum; /* the timeout may be set later */
    if (!sum || !timeout_ns || age_ns(&pool->sweep.orphans, sum, now) < timeout_ns)
        return;
    uint32_t count = 0;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);)
        count += expire_ticket(pool, walk.index);
    log_line("pool %s: took back %u lease%s that nobody took over within handoff_timeout",
             pool->name, count, sb_plural(count));
    capacity_notify(&pool->capacity);
}

void queues_sweep(struct pool *pool)
{
    pool->sweep.is_due = false;
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    expire_tickets(pool, bag, sb_now_ns());
    queues_mend(pool);
    for (uint32_t queue = 0; queue < bag->queue_count; queue++) {
        sb_room_repair(bag, queue);
        log_failures(pool, bag, queue);
    }
}
