/* The daemon's pools: finding, recording, pausing and shutting them. */
#ifndef SB_POOL_POOL_H
#define SB_POOL_POOL_H

#include "daemon/store/member_table.h"
#include "daemon/store/segment.h"
#include "shm/scan.h"

struct deaths;
struct lifecycle;
struct member;

/* Since when the daemon has seen the same lease in a slot, or the same wait in a cell. */
struct sighting {
    uint64_t what;
    int64_t since_ns;
};

struct cell_sighting {
    struct sighting wait;
    uint32_t signal;
};

/* Hears how making, changing or destroying a pool ended: at once, or later. */
struct outcome {
    void (*report)(void *context, int rc, const struct sb_error *error);
    void *context;
};

/* What a pool is to be made as, or changed to. Start from zeroes. */
struct pool_spec {
    struct sb_settings settings;      /* finished, with the numbers of its user and group */
    struct environments environments; /* of the commands that are being set */
    bool client_reserves;             /* its buffers; else the daemon does */
};

void pool_spec_free(struct pool_spec *spec);

struct pool {
    char name[SB_NAME_SIZE];
    struct record record;
    struct sb_settings settings;
    struct environments environments;
    struct segment segment;
    struct sb_error trouble; /* why it is shut */
    bool busy;               /* its memory is being reserved, or its slots destroyed */
    bool rebooted;           /* this daemon found its record from an earlier boot */
    int guard;               /* bound while it has members; else -1 */
    struct timer unguarding;
    TAILQ_ENTRY(pool) link;

    /* member.c and reclaim.c */
    int member_table;
    struct member **members; /* by index */
    uint32_t member_room;
    uint32_t member_count;
    LIST_HEAD(, member) suspects;
    struct timer settling;

    /* supply.c */
    bool draining; /* a slot that is out of service is still held */

    struct lifecycle *life; /* NULL if its slots need no looking after */

    /* destroy.c */
    struct outcome destroyed;
    struct timer awaiting_holders;

    /* sweep.c */
    struct sighting *slot_sightings;
    uint32_t slot_sighting_room;
    struct cell_sighting *cell_sightings;
    uint32_t cell_sighting_room;
    struct sb_unanswered unanswered;
    uint32_t next_lock_check;
    int64_t swept_ns;

    struct deaths *deaths; /* history.c; NULL until there is one */
};

TAILQ_HEAD(pool_list, pool);
extern struct pool_list pools; /* by name */

/* A pool that is not open is being made, or is shut until its old members have gone. */
static inline bool pool_is_open(const struct pool *pool)
{
    return pool->segment.bag.segment;
}

static inline const struct sb_bag *pool_bag(struct pool *pool)
{
    return segment_bag(&pool->segment);
}

static inline uint32_t pool_limit(const struct pool *pool)
{
    return (uint32_t)pool->settings.number[SB_SET_SLOTS];
}

struct pool *pool_find(const char *name);
uint32_t pools_count(void);

/* One that is in the list, with no settings and no files. NULL if there is no memory. */
struct pool *pool_add(const char *name);
/* Frees it, and leaves its files. */
void pool_forget(struct pool *pool);

/* Writes this record with the pool's settings, and then makes it the pool's. */
int pool_save(struct pool *pool, const struct record *record, struct sb_error *error);

/* Before a member is admitted. -EADDRINUSE if another pool of its name is in use. */
int pool_take_guard(struct pool *pool, struct sb_error *error);
/* The same check, before anything is made or destroyed. */
int pool_check_guard(const struct pool *pool, struct sb_error *error);

/* make.c. Both take over the spec. */
void pool_create(const char *name, struct pool_spec *spec, struct outcome outcome);
void pool_change(struct pool *pool, struct pool_spec *spec, struct outcome outcome);
/* Gives a shut pool, which has no members and nothing made, a new segment. */
void pool_remake(struct pool *pool);
/* For an outcome that nobody waits for. */
void pool_log_failure(void *context, int rc, const struct sb_error *error);

/* 0 if a pool with these settings has the same things in its slots, whatever their number. */
int pool_check_alike(const struct pool *pool, const struct sb_settings *settings,
                     struct sb_error *error);

/* 0 if the live pool can take on these settings. */
int pool_check_change(const struct pool *pool, const struct sb_settings *settings,
                      struct sb_error *error);

int pool_pause(struct pool *pool, bool paused, struct sb_error *error);

/* destroy.c. A pool stays, shut, while it has holders or a token that could not be destroyed.
 */
void pool_destroy(struct pool *pool, bool by_force, struct outcome outcome);
void pool_resume_destroying(struct pool *pool);
/* Removes a destroyed pool if nothing keeps it any more. True if it has gone. */
bool pool_finish_destroying(struct pool *pool);
/* Removes its files, and frees it. */
void pool_erase(struct pool *pool);
/* From the lifecycle: what was made for a segment that has gone is now destroyed. */
void pool_on_cleared(struct pool *pool);

/* Shuts it if its segment is damaged, and makes it anew once it can. True if it is open. */
bool pool_verify(struct pool *pool);
void pool_shut(struct pool *pool, const char *why);

/* adopt.c. Fails if a pool's members cannot all be watched: to go on would grant their slots
 * twice. */
int pools_adopt(struct sb_error *error);
/* Leaves the pools for the next daemon. */
void pools_release(void);

#endif
