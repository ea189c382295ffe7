/* The worst waits, and the holders that caused the most waiting. */
#include <string.h>

#include "client/cli/trace/record.h"
#include "client/cli/trace/table.h"

struct account {
    struct {
        const char *pool;
        struct party holder;
        uint32_t unused;
    } key;
    uint64_t waits;
    int64_t waited_ns;
};

static struct summary summary;
static struct table accounts = TABLE_OF(struct account);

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
    struct account wanted = {.key = {record->pool, record->behind, 0}};
    struct account *account = table_get(&accounts, &wanted.key);
    account->waits++;
    account->waited_ns += record->waited_ns;
}

static void rank_account(void *entry, void *unused)
{
    (void)unused;
    const struct account *account = entry;
    struct culprit culprit = {account->key.pool, account->key.holder, account->waits,
                              account->waited_ns};
    RANK(summary.culprits, summary.culprit_count, culprit);
}

const struct summary *summary_finish(void)
{
    table_each(&accounts, rank_account, NULL);
    return &summary;
}
