/* What the keys about hosts and claims mean, and how they are written. helper.h lists the keys. */
#ifndef SB_CLUSTER_VIEW_H
#define SB_CLUSTER_VIEW_H

#include "daemon/cluster/definition.h"
#include "daemon/cluster/etcd_mirror.h"
#include "daemon/cluster/plan.h"

/* The value of hosts/ID. */
struct host_record {
    char name[CLUSTER_HOST_NAME_SIZE];
    uint64_t instance;  /* 0 if a recovery wrote the record, and knew only that the host exists */
    uint64_t epoch;     /* random, and new whenever the host's claims are to be void */
    uint64_t helper;    /* random, for each run of the program */
    int64_t timeout_ns; /* that it obeys; 0 for none */
    int64_t recovered;  /* the last recovery for which it has written its claims again */
};

/* Each revision is that of a key's last write, and 0 if there is no such key. */
struct host {
    uint64_t id;
    int64_t revision;
    struct host_record record;
    int64_t alive_revision;
    int64_t lease;
    int64_t silent_since;
    int64_t missed_ns; /* when this record was first seen without alive/ID; 0 while it has one */
    int64_t demand_revision;
    int64_t demanded_ns; /* when the watch brought that demand; 0 if it came in a listing */
    struct demand demand;
    uint32_t claim_count;
    int64_t offer_revision; /* of the oldest offer to it */
    int64_t offered_ns;     /* when that was first seen */
};

struct claim {
    int64_t revision;
    uint32_t host; /* NO_HOST if it is free or void */
    bool is_offer;
    enum cluster_last_lease last_lease;
};

/* Start from zeroes. */
struct view {
    struct host *hosts; /* sorted by id */
    uint32_t host_count;
    struct claim *claims; /* of each of the definition's slots */
    uint64_t listings;
    int64_t recovery_revision;
    int64_t recovery; /* its number, which is higher than that of any earlier one */
    bool is_recovering;
};

void view_update(struct view *view, const struct etcd_mirror *mirror,
                 const struct definition *definition, int64_t now_ns);
void view_free(struct view *view);
/* NO_HOST if it has no record. */
uint32_t view_find(const struct view *view, uint64_t id);
struct claim view_claim(const struct view *view, const struct etcd_mirror *mirror, const char *key);

struct key_name {
    char text[32];
};

struct key_name host_key(const char *folder, uint64_t id);

/* What these give is to be freed. */
char *record_text(const struct host_record *record);
/* `host` is NULL for a free claim, which is worth a key only for its last lease. */
char *claim_text(const struct host *host, bool is_offer, enum cluster_last_lease last_lease);
char *demand_text(const struct demand *demand, const struct definition *definition);
char *recovery_text(int64_t number, bool is_over);

#endif
