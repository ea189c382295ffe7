/* Transactions and leases. */
#ifndef SB_CLUSTER_ETCD_WRITES_H
#define SB_CLUSTER_ETCD_WRITES_H

#include "daemon/cluster/etcd.h"

/* etcd's default --max-txn-ops, for the conditions and for the writes alike. */
#define ETCD_MAX_OPERATIONS 128u

/*
 * Writes that happen together, at one revision, if every condition holds. Start from zeroes. No key
 * may be written twice. One whose conditions fail changes no revision, but still goes through the
 * log.
 */
struct etcd_transaction {
    json_t *conditions;
    json_t *writes;
};

/* The key was last written at this revision. With 0, it does not exist. */
void etcd_if_revision(struct etcd_transaction *transaction, const char *key, int64_t revision);
/* No key under the prefix was written after this revision. It does not see deletions. */
void etcd_if_none_newer(struct etcd_transaction *transaction, const char *prefix, int64_t revision);

/* `lease` is 0 for a key that lasts. */
void etcd_put(struct etcd_transaction *transaction, const char *key, const char *value,
              int64_t lease);
void etcd_delete(struct etcd_transaction *transaction, const char *key);
void etcd_delete_all(struct etcd_transaction *transaction, const char *prefix);

/* How many more conditions, and as many writes, there is room for. */
size_t etcd_room(const struct etcd_transaction *transaction);

/* Both leave the transaction as zeroes again. */
struct etcd_call *etcd_commit(struct etcd *etcd, struct etcd_transaction *transaction,
                              etcd_callback *callback, void *context);
void etcd_abandon(struct etcd_transaction *transaction);
/* Whether it was done, and its conditions held. */
bool etcd_committed(const struct etcd_answer *answer);

/* etcd raises a length that is under about one and a half election timeouts. */
struct etcd_call *etcd_grant(struct etcd *etcd, int64_t seconds, etcd_callback *callback,
                             void *context);
struct etcd_call *etcd_renew(struct etcd *etcd, int64_t lease, etcd_callback *callback,
                             void *context);
/* Also deletes the lease's keys. */
struct etcd_call *etcd_revoke(struct etcd *etcd, int64_t lease, etcd_callback *callback,
                              void *context);

/* From a grant or a renewal that was done. A renewal gives 0 seconds if the lease has expired. */
int64_t etcd_lease_id(const struct etcd_answer *answer);
int64_t etcd_lease_seconds(const struct etcd_answer *answer);

#endif
