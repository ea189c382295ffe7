/* Making a pool, and changing it. Both may have to reserve memory first, outside the loop. */
#ifndef SB_POOL_MAKE_H
#define SB_POOL_MAKE_H

#include "daemon/pool/pool.h"

/* What a pool is to be made as, or changed to. Start from zeroes. */
struct pool_spec {
    struct sb_settings settings;      /* finished, with the numbers of its user and group */
    struct environments environments; /* of the commands that are being set */
    uint64_t shared_origin;           /* for the record of a new pool */
    bool client_reserves;             /* its buffers; else the daemon does */
};

void pool_spec_free(struct pool_spec *spec);

/* Fills in what a change leaves unsaid. The ids of a user or group that it names must be known. */
int pool_inherit(const struct pool *pool, struct sb_settings *change, struct sb_error *error);

/* Members that have joined already would not notice that their tokens can be replaced. */
int pool_check_revocable(const struct pool *pool, const struct sb_settings *settings,
                         struct sb_error *error);

/* Both take over the spec. The first is for a pool just added, and erases it on failure. */
void pool_make(struct pool *pool, struct pool_spec *spec, struct completion completion);
void pool_change(struct pool *pool, struct pool_spec *spec, struct completion completion);
/* Gives a shut pool, which has no members and nothing made, a new segment. */
void pool_remake(struct pool *pool);

/* The report of a completion that nobody waits for. */
void pool_log_failure(void *context, int rc, const struct sb_error *error);

/* Puts the ids of the settings' user and group in the record. */
int pool_assign_owner(const struct sb_settings *settings, struct record *record,
                      struct sb_error *error);

/* Which of libpq's variables would make the spec's connections unlike the pool's, or NULL. */
const char *pool_changed_variable(const struct pool *pool, const struct pool_spec *spec);

/* Such as "slots from 6 to 3, password"; or "" if the two agree. */
struct sb_error pool_describe_changes(const struct sb_settings *old, const struct sb_settings *new);

#endif
