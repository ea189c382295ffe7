#include "client/cli/doctor/pipelines.h"

#include <inttypes.h>

#include "client/cli/doctor/findings.h"
#include "common/clock.h"

#define STEADY_NS SB_SECOND

static bool has_stopped(const struct pool_report *part)
{
    bool waits[SB_MAX_MEMBERS] = {false};
    bool wants_buffer = false;
    for (const struct sb_report_waiter *waiter = NULL;
         (waiter = report_next(part, SB_ENTRY_WAITER, waiter));) {
        if (waiter->waited_ns < STEADY_NS)
            continue;
        waits[waiter->member % SB_MAX_MEMBERS] = true;
        wants_buffer |= !*waiter->queue;
    }
    for (const struct sb_report_holder *holder = NULL;
         (holder = report_next(part, SB_ENTRY_HOLDER, holder));)
        if (!waits[holder->member % SB_MAX_MEMBERS] || holder->is_exported)
            return false;
    return wants_buffer && !part->pool->free && !part->pool->paused;
}

/* Only a warning, since a receiver may yet start, and a holder may have other threads. */
bool doctor_check_pipeline(const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    uint64_t messages = 0;
    uint64_t dead_letters = 0;
    for (const struct sb_report_queue *queue = NULL;
         (queue = report_next(part, SB_ENTRY_QUEUE, queue));) {
        messages += queue->depth;
        dead_letters += queue->dead_letters;
    }
    if (messages + dead_letters == 0 || !has_stopped(part))
        return true;
    doctor_find(GRADE_WARN, "pipeline",
                "'%s' has stopped: no buffer is free, and no holder is at work", pool->name);
    doctor_add("Queued: %" PRIu64 ". Dead letters: %" PRIu64 ". Held by processes that wait: %u.",
               messages, dead_letters, pool->holders);
    doctor_add(
        "-> Receive or purge those messages, or add buffers with `slotbag set %s --slots N`.",
        pool->name);
    return false;
}
