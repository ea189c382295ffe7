#include "daemon/cluster/shared_tasks.h"

#include <inttypes.h>
#include <sys/param.h>

#include "common/clock.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/recovery.h"
#include "daemon/cluster/writes.h"

#define OFFER_NS SB_SECOND
#define RANK_DELAY_NS (100 * SB_MS)

bool has_timed_out(struct helper *helper, const struct host *host)
{
    int64_t timeout_ns = host->record.timeout_ns;
    if (host->alive_revision || !timeout_ns || !has_come(helper, host->missed_ns + timeout_ns))
        return false;
    /* After a loss the record may be old, and its revision may have been seen before. */
    int64_t defined_ns = helper->definition.host_timeout_ns;
    return !helper->view.is_recovering ||
           (defined_ns && recovery_has_lasted(helper, MAX(defined_ns, timeout_ns)));
}

static void note_silence(struct write *write, const struct host *host)
{
    if_unchanged(write, host_key("hosts", host->id).text);
    if_unchanged(write, host_key("silent", host->id).text);
    put_lasting(write, host_key("silent", host->id).text,
                formatted("%" PRId64, (int64_t)time(NULL)));
}

/* Its demand goes too, or it would be offered them again. If it lives, it asks anew. */
static void withdraw_offers(struct write *write, uint32_t host)
{
    const struct helper *helper = write->helper;
    for (uint32_t i = 0; i < helper->definition.slot_count && has_room(write); i++) {
        struct claim claim = helper->view.claims[i];
        if (claim.host == host && claim.is_offer)
            free_claim(write, helper->definition.slots[i].key, claim.last_lease);
    }
    delete_key(write, host_key("demand", helper->view.hosts[host].id).text);
}

static void add_shared_tasks(struct write *write)
{
    struct helper *helper = write->helper;
    const struct view *view = &helper->view;
    if (view->is_recovering && recovery_is_complete(helper)) {
        put_lasting(write, "recovery", recovery_text(view->recovery, true));
        return;
    }
    for (uint32_t i = 0; i < view->host_count && has_room(write); i++) {
        const struct host *host = &view->hosts[i];
        if (has_timed_out(helper, host))
            forget_host(write, host);
        else if (!host->alive_revision && !host->silent_since)
            note_silence(write, host);
        else if (i != helper->self && host->offer_revision &&
                 has_come(helper, host->offered_ns + OFFER_NS))
            withdraw_offers(write, i);
    }
}

void do_shared_tasks(struct helper *helper)
{
    struct write write = {.helper = helper};
    add_shared_tasks(&write);
    if (!write.transaction.writes) {
        helper->shared_task_since_ns = 0;
        return;
    }
    if_in_session(&write);
    uint32_t rank = 0;
    for (uint32_t i = 0; i < helper->self; i++)
        rank += helper->view.hosts[i].alive_revision != 0;
    helper->shared_task_since_ns = helper->shared_task_since_ns ?: helper->now_ns;
    if (has_come(helper, helper->shared_task_since_ns + rank * RANK_DELAY_NS) && can_write(helper))
        commit(&write);
    etcd_abandon(&write.transaction);
}
