#include "daemon/cluster/writes.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/text.h"

#define ROOM_TO_SPARE 8
#define RETRY_NS (100 * SB_MS)
#define REFUSED_RETRY_NS SB_SECOND

bool can_write(struct helper *helper)
{
    return !helper->write && helper->mirror.is_current &&
           helper->mirror.revision >= helper->written_revision &&
           has_come(helper, helper->next_write_ns);
}

void if_in_session(struct write *write)
{
    if_unchanged(write, host_key("hosts", write->helper->start.host_id).text);
    if_unchanged(write, "recovery");
}

static char *whole_key(const struct write *write, const char *name)
{
    return formatted("%s%s", write->helper->mirror.prefix, name);
}

void if_unchanged(struct write *write, const char *name)
{
    const struct etcd_key *found = etcd_mirror_find(&write->helper->mirror, name);
    SB_AUTO_FREE char *key = whole_key(write, name);
    etcd_if_revision(&write->transaction, key, found ? found->modified : 0);
}

static void put(struct write *write, const char *name, char *value, int64_t lease)
{
    SB_AUTO_FREE char *key = whole_key(write, name);
    etcd_put(&write->transaction, key, value, lease);
    free(value);
}

void put_lasting(struct write *write, const char *name, char *value)
{
    put(write, name, value, 0);
}

void put_on_lease(struct write *write, const char *name, char *value)
{
    put(write, name, value, write->helper->lease.id);
}

void delete_key(struct write *write, const char *name)
{
    SB_AUTO_FREE char *key = whole_key(write, name);
    etcd_delete(&write->transaction, key);
}

void free_claim(struct write *write, const char *key, enum cluster_last_lease last_lease)
{
    if_unchanged(write, key);
    if (last_lease == CLUSTER_WAS_RETURNED)
        delete_key(write, key);
    else
        put_lasting(write, key, claim_text(NULL, false, last_lease));
}

void put_last_write(struct write *write)
{
    put_lasting(write, "last_write", escaped(write->helper->start.host_name));
}

void forget_host(struct write *write, const struct host *host)
{
    SB_AUTO_FREE char *alive = whole_key(write, host_key("alive", host->id).text);
    etcd_if_revision(&write->transaction, alive, 0);
    if_unchanged(write, host_key("hosts", host->id).text);
    delete_key(write, host_key("hosts", host->id).text);
    delete_key(write, host_key("silent", host->id).text);
}

bool has_room(const struct write *write)
{
    return etcd_room(&write->transaction) > ROOM_TO_SPARE;
}

static void on_answer(void *context, const struct etcd_answer *answer)
{
    struct helper *helper = context;
    int64_t now_ns = sb_now_ns();
    helper->write = NULL;
    helper->written_ns = now_ns;
    helper->write_trouble = (struct trouble){answer->outcome, answer->error};
    if (answer->outcome == ETCD_NO_LEASE) {
        helper->write_trouble = (struct trouble){0};
        helper->lease.next_ns = 0; /* the renewal finds out too */
    }
    if (answer->outcome != ETCD_DONE) {
        helper->next_write_ns =
            now_ns + (answer->outcome == ETCD_REFUSED ? REFUSED_RETRY_NS : RETRY_NS);
    } else if (etcd_committed(answer)) {
        helper->written_revision = answer->revision;
        helper->conflicts = 0;
    } else {
        /* Some key has changed since it was sent. Hosts that start together look in other places.
         */
        helper->written_revision++;
        helper->first_slot = (uint32_t)(random_id() % SB_MAX_CLUSTER_SLOTS);
        if (++helper->conflicts > 2)
            helper->next_write_ns =
                now_ns + (int64_t)(random_id() % MIN(helper->conflicts * SB_MS, RETRY_NS));
    }
}

bool commit(struct write *write)
{
    struct helper *helper = write->helper;
    if (!write->transaction.writes) {
        etcd_abandon(&write->transaction);
        return false;
    }
    helper->written_revision = helper->mirror.revision;
    helper->write = etcd_commit(helper->etcd, &write->transaction, on_answer, helper);
    return true;
}
