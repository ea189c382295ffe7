/* The helper's transactions: one at a time, and each on a mirror that has the last. */
#ifndef SB_CLUSTER_WRITES_H
#define SB_CLUSTER_WRITES_H

#include "daemon/cluster/helper.h"

/* Start from zeroes, with `helper` set. Keys are named without the pool's prefix. */
struct write {
    struct helper *helper;
    struct etcd_transaction transaction;
};

bool can_write(struct helper *helper);

/* Only this session can commit it, and only while no recovery begins or ends. */
void if_in_session(struct write *write);
/* The key is as the mirror has it, or absent if the mirror has none. */
void if_unchanged(struct write *write, const char *name);
/* Frees the value. */
void put_lasting(struct write *write, const char *name, char *value);
void put_on_lease(struct write *write, const char *name, char *value);
void delete_key(struct write *write, const char *name);
/* On condition that it is as it was. A key stays only to tell the next holder of the last. */
void free_claim(struct write *write, const char *key, enum cluster_last_lease last_lease);
void put_last_write(struct write *write);
/* On condition that it is as it was, and silent (step 7 in helper.h). */
void forget_host(struct write *write, const struct host *host);
/* Whether it has room for another claim, and what may follow the claims. */
bool has_room(const struct write *write);

/* False, and nothing is sent, if it would write nothing. */
bool commit(struct write *write);

#endif
