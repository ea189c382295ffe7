/*
 * The claims that this host has on the slots of a pool in a cluster, and the slot that each lets it
 * lend. A slot without one is out of service (capacity.h).
 *
 * A claim is in the file before its slot is unparked, and the slot is *released* (parked, with
 * nothing made in it) before the claim leaves the file. Only the daemon unparks. So wherever it is
 * killed, its successor finds a claim for each slot that may be in use, and none that was given up.
 *
 * A claim on a listed value is for any one slot with that value. Which one is not stored: it is
 * worked out again, starting with the slots that are not released.
 */
#ifndef SB_POOL_CLAIMS_H
#define SB_POOL_CLAIMS_H

#include "daemon/pool/lifecycle.h"
#include "daemon/store/claims_file.h"

struct claim {
    uint64_t key;     /* of its value; 0 unless the pool lists its values */
    uint32_t index;   /* of its slot, or SB_NONE */
    bool is_new;      /* its slot has yet to be marked with its last lease's end */
    bool is_drained;  /* that slot */
    bool is_obsolete; /* the pool has no such slot any more */
    bool is_leaving;  /* it is out of service, and is given up once it is released */
    bool is_recalled; /* it leaves if it is among the first to be returned */
    struct age age;   /* since when its slot has had this generation */
    struct cluster_claim stored;
};

struct claims {
    struct claims_file file;
    struct claim *list; /* in the order of the file */
    uint32_t count;
    uint32_t room;
    uint64_t *listed; /* the keys of the pool's values, sorted; NULL if it lists none */
    uint32_t limit;
    uint32_t serving;         /* how many are in service */
    uint32_t silent;          /* how many the cluster's silent hosts have */
    struct sb_error shortage; /* where the other slots are, for a borrower that goes without */
    bool can_move;            /* waiting may bring those here */
    bool is_sampled;          /* waiters come so often that they should not ask the daemon */
    uint32_t notices;         /* how often they have, lately */
    struct timer timer;       /* fires when the words or the settings may have changed */
};

/* Start from zeroes. Loads the file, if there is one that counts. */
int claims_open(struct claims *claims, const char *pool, struct sb_error *error);
/* Writes a new file from memory. */
int claims_rewrite(struct claims *claims, const char *pool, struct sb_error *error);
void claims_close(struct claims *claims);

/* Comes first, and again whenever the cluster's settings have changed. They may be unfinished. */
int claims_take_settings(struct claims *claims, const struct sb_settings *settings,
                         struct sb_error *error);

/* NULL if the host has no claim with that value and number. */
struct claim *claims_find(const struct claims *claims, const struct cluster_claim *named);
/* One that the host has already only gets its new revision. */
int claims_add(struct claims *claims, const struct cluster_claim *got, struct sb_error *error);
/* The last claim takes its place. */
int claims_remove(struct claims *claims, struct claim *claim, struct sb_error *error);

/* `lifecycle` is NULL for a plain pool. SB_NONE counts as released. */
bool slot_is_released(const struct sb_bag *bag, const struct lifecycle *lifecycle, uint32_t index);

/* For a claim on a given slot that is about to be given up. */
enum cluster_last_lease claim_last_lease(const struct claim *claim, const struct sb_bag *bag);

/* Gives each claim its slot, and sets CLAIMED in the plan (circulate.h) for those that may lend. */
void claims_mark_slots(struct claims *claims, const struct sb_bag *bag,
                       const struct lifecycle *lifecycle, uint8_t plan[], uint32_t size);

#endif
