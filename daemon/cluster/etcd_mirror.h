/*
 * A copy of the keys under one prefix. It lists them at one revision, and watches from the next.
 * Whenever the watch ends it lists them afresh, so compaction, a change of endpoint and a store
 * that was restored from a backup need no case of their own.
 */
#ifndef SB_CLUSTER_ETCD_MIRROR_H
#define SB_CLUSTER_ETCD_MIRROR_H

#include "daemon/cluster/etcd.h"

struct etcd_key {
    char *name; /* without the prefix */
    char *value;
    int64_t created; /* revisions */
    int64_t modified;
    int64_t lease;
};

struct etcd_keys {
    struct etcd_key *list; /* sorted by name */
    size_t count;
};

/* Start from zeroes, with the first fields set. */
struct etcd_mirror {
    struct etcd *etcd;
    const char *prefix; /* ends with '/' */
    /* After each change of what follows. It never sees part of a transaction. */
    void (*on_change)(struct etcd_mirror *mirror);

    struct etcd_keys keys; /* the last that were seen, even while it is not current */
    int64_t revision;      /* they are as they were at this one; a restore lowers it */
    int64_t cluster_id;
    uint64_t listings;         /* how often the keys have been replaced whole */
    bool is_current;           /* it is watching */
    enum etcd_outcome outcome; /* this and the next say why it is not */
    struct sb_error error;

    struct etcd_call *call;
    struct etcd_keys listed;
    int64_t listed_revision;
};

/* Starts afresh. The caller does so at first, and again a while after each failure. */
void etcd_mirror_start(struct etcd_mirror *mirror);
static inline bool etcd_mirror_has_failed(const struct etcd_mirror *mirror)
{
    return !mirror->call;
}
void etcd_mirror_free(struct etcd_mirror *mirror);

/* NULL if there is none. */
const struct etcd_key *etcd_mirror_find(const struct etcd_mirror *mirror, const char *name);
/* Those whose names begin with this. They last until the next change. */
struct etcd_keys etcd_mirror_under(const struct etcd_mirror *mirror, const char *start);

#endif
