#include "daemon/pool/redelivery.h"

#include <inttypes.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "common/values.h"
#include "daemon/os/log.h"
#include "shm/queue.h"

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

bool redeliver_message(struct pool *pool, uint32_t index, uint64_t granted)
{
    const struct sb_bag *bag = &pool->segment.bag;
    struct sb_message_info info = sb_message_info_of(bag, index, granted);
    if (info.queue >= bag->queue_count)
        return false;
    if (info.redeliveries < pool->settings.number[SB_SET_REDELIVER] &&
        sb_queue_redeliver(bag, index, granted)) {
        sb_count(&bag->queues[info.queue].redelivered);
        return true;
    }
    /* Before it is freed: a daemon killed in between may count it twice, but never not at all. */
    sb_count(&bag->queues[info.queue].dropped);
    log_line("pool %s: dropped a message of %" PRIu64
             " bytes from queue %s; %u receiver%s died with it",
             pool->name, info.length, queue_name_of(pool, info.queue).text, info.redeliveries + 1,
             sb_plural(info.redeliveries + 1));
    return false;
}

void queues_mend(struct pool *pool)
{
    if (!pool_is_open(pool) || !pool->segment.queue_count)
        return;
    uint32_t high_water = sb_slot_high_water(&pool->segment.bag);
    SB_AUTO_FREE uint64_t *scratch = calloc(high_water + 1, sizeof(*scratch));
    if (scratch) /* else the next sweep does it */
        sb_queues_repair(pool_bag(pool), scratch, high_water);
}
