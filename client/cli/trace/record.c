#include "client/cli/trace/record.h"

#include "client/cli/trace/table.h"
#include "common/clock.h"

const char *outcome_text(int outcome)
{
    switch (-outcome) {
    case 0:
        return "served";
    case ETIMEDOUT:
        return "timed out";
    case EOWNERDEAD:
        return "died waiting";
    case EINPROGRESS:
        return "still waiting";
    case EINTR:
        return "interrupted";
    case ECANCELED:
        return "cancelled";
    case ESHUTDOWN:
        return "pool destroyed";
    default:
        return "failed";
    }
}

int64_t wall_time_ns(int64_t monotonic_ns)
{
    return sb_wall_ns() - (sb_now_ns() - monotonic_ns);
}

static struct summary summary;
static struct table blockers = TABLE_OF(struct blocker);

/* Keeps a list of up to RANKED in order of waited_ns. */
#define RANK(list, count, item)                                                                    \
    do {                                                                                           \
        size_t at = (count) < RANKED ? (count)++ : RANKED;                                         \
        for (; at > 0 && (list)[at - 1].waited_ns < (item).waited_ns; at--)                        \
            if (at < RANKED)                                                                       \
                (list)[at] = (list)[at - 1];                                                       \
        if (at < RANKED)                                                                           \
            (list)[at] = (item);                                                                   \
    } while (0)

void summary_add(const struct record *record)
{
    if (record->kind != RECORD_WAIT || record->queue)
        return;
    summary.waits++;
    summary.timed_out += record->outcome == -ETIMEDOUT;
    summary.died += record->outcome == -EOWNERDEAD;
    summary.unfinished += record->outcome == -EINPROGRESS;
    summary.waited_ns += record->waited_ns;
    struct record kept = *record;
    kept.stack = NULL;
    RANK(summary.worst, summary.worst_count, kept);
    if (!record->behind.pid)
        return;
    struct blocker wanted = {.key = {record->pool, record->behind}};
    struct blocker *blocker = table_get(&blockers, &wanted.key);
    blocker->waits++;
    blocker->waited_ns += record->waited_ns;
}

static void rank_blocker(void *entry, void *unused)
{
    (void)unused;
    const struct blocker *blocker = entry;
    RANK(summary.blockers, summary.blocker_count, *blocker);
}

const struct summary *summary_finish(void)
{
    table_each(&blockers, rank_blocker, NULL);
    return &summary;
}
