#include "daemon/cluster/etcd_writes.h"

#include <sys/param.h>

#include "daemon/cluster/etcd_json.h"

static void append(json_t **list, json_t *item)
{
    if (!*list)
        *list = json_array();
    if (json_array_append_new(*list, item) < 0)
        abort();
}

void etcd_if_revision(struct etcd_transaction *transaction, const char *key, int64_t revision)
{
    append(&transaction->conditions,
           json_pack("{sossssso}", "key", etcd_from_text(key), "target", "MOD", "result", "EQUAL",
                     "mod_revision", etcd_from_number(revision)));
}

void etcd_if_none_newer(struct etcd_transaction *transaction, const char *prefix, int64_t revision)
{
    append(&transaction->conditions,
           json_pack("{sosossssso}", "key", etcd_from_text(prefix), "range_end",
                     etcd_prefix_end(prefix), "target", "MOD", "result", "LESS", "mod_revision",
                     etcd_from_number(revision + 1)));
}

void etcd_put(struct etcd_transaction *transaction, const char *key, const char *value,
              int64_t lease)
{
    append(&transaction->writes,
           json_pack("{s{sososo}}", "request_put", "key", etcd_from_text(key), "value",
                     etcd_from_text(value), "lease", etcd_from_number(lease)));
}

void etcd_delete(struct etcd_transaction *transaction, const char *key)
{
    append(&transaction->writes,
           json_pack("{s{so}}", "request_delete_range", "key", etcd_from_text(key)));
}

void etcd_delete_all(struct etcd_transaction *transaction, const char *prefix)
{
    append(&transaction->writes,
           json_pack("{s{soso}}", "request_delete_range", "key", etcd_from_text(prefix),
                     "range_end", etcd_prefix_end(prefix)));
}

size_t etcd_room(const struct etcd_transaction *transaction)
{
    size_t used =
        MAX(json_array_size(transaction->conditions), json_array_size(transaction->writes));
    return ETCD_MAX_OPERATIONS - MIN(used, ETCD_MAX_OPERATIONS);
}

struct etcd_call *etcd_commit(struct etcd *etcd, struct etcd_transaction *transaction,
                              etcd_callback *callback, void *context)
{
    json_t *body =
        json_pack("{so*so*}", "compare", transaction->conditions, "success", transaction->writes);
    *transaction = (struct etcd_transaction){0};
    return etcd_call(etcd, "/v3/kv/txn", body, callback, context);
}

void etcd_abandon(struct etcd_transaction *transaction)
{
    json_decref(transaction->conditions);
    json_decref(transaction->writes);
    *transaction = (struct etcd_transaction){0};
}

bool etcd_committed(const struct etcd_answer *answer)
{
    return json_is_true(json_object_get(answer->body, "succeeded"));
}

struct etcd_call *etcd_grant(struct etcd *etcd, int64_t seconds, etcd_callback *callback,
                             void *context)
{
    return etcd_call(etcd, "/v3/lease/grant", json_pack("{so}", "TTL", etcd_from_number(seconds)),
                     callback, context);
}

struct etcd_call *etcd_renew(struct etcd *etcd, int64_t lease, etcd_callback *callback,
                             void *context)
{
    return etcd_call(etcd, "/v3/lease/keepalive", json_pack("{so}", "ID", etcd_from_number(lease)),
                     callback, context);
}

struct etcd_call *etcd_revoke(struct etcd *etcd, int64_t lease, etcd_callback *callback,
                              void *context)
{
    return etcd_call(etcd, "/v3/lease/revoke", json_pack("{so}", "ID", etcd_from_number(lease)),
                     callback, context);
}

int64_t etcd_lease_id(const struct etcd_answer *answer)
{
    return etcd_number(answer->body, "ID");
}

int64_t etcd_lease_seconds(const struct etcd_answer *answer)
{
    return MAX(etcd_number(answer->body, "TTL"), 0);
}
