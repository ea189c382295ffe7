/*
 * A pool, its states, and the list of pools.
 *
 *   create                            change
 *   -----> MAKING ---------> OPEN <----------> CHANGING
 *           ^  | no room      | its segment is damaged or removed
 *           |  v              v
 *           |  SHUT <---------+              adopt ---> OPEN, SHUT, UNREADABLE or DESTROYING
 *           |   | its old members have gone
 *           |   v
 *          CLEARING
 *
 *   destroy, from any state but MAKING, CHANGING and DESTROYING
 *   -----> DESTROYING --> AWAITING_HOLDERS --> UNDESTROYED
 *              |               |
 *              +---------------+--> the pool is erased
 *
 * make.c leaves MAKING and CHANGING, supervise.c leaves SHUT and CLEARING, and destroy.c has the
 * last three. A pause is no state: it lowers what capacity.h may lend.
 */
#ifndef SB_POOL_POOL_H
#define SB_POOL_POOL_H

#include "daemon/pool/ages.h"
#include "daemon/pool/capacity.h"
#include "shm/scan.h"

enum pool_state {
    POOL_SHUT,     /* it has no segment, and gets a new one when nobody uses the old */
    POOL_CLEARING, /* what was made for the old segment is being destroyed */
    POOL_MAKING,   /* the memory of a new segment is being reserved */
    POOL_OPEN,
    POOL_CHANGING,         /* open, while the memory of more slots is being reserved */
    POOL_UNREADABLE,       /* its record is left for a daemon that can read it, or for `destroy` */
    POOL_DESTROYING,       /* its slots are being destroyed */
    POOL_AWAITING_HOLDERS, /* destroyed, but its name stays taken until its holders have gone */
    POOL_UNDESTROYED,      /* destroyed, but for tokens whose `destroy` command failed */
};

/* Hears how making, changing or destroying a pool ended: at once, or later. */
struct completion {
    void (*report)(void *context, int rc, const struct sb_error *error);
    void *context;
};

struct pool {
    char name[SB_NAME_SIZE];
    enum pool_state state;
    struct sb_error trouble; /* why it is not open */
    struct record record;
    struct sb_settings settings;
    struct environments environments;
    struct segment segment;
    bool rebooted;    /* this daemon found its record from an earlier boot */
    int64_t retry_ns; /* making it anew has failed, and sweeps do not try again before this */
    TAILQ_ENTRY(pool) link;

    struct members members;
    struct capacity capacity;
    struct ages ages;
    struct {
        int socket; /* bound while the pool has members; else -1 */
        struct timer release;
    } guard;
    struct {
        uint32_t *signals; /* each cell's, at the last sweep */
        uint32_t signal_room;
        uint32_t next_lock;
        struct sb_unanswered unanswered;
        bool is_due;            /* even if the pool has no members */
        struct age orphans;     /* since when the same tickets have had no exporter */
        struct age *references; /* of each one's lease, from the first reference */
        uint32_t reference_room;
    } sweep;
    struct {
        struct completion completion;
        struct timer check_holders;
    } destroy;
    struct timer expiry;
    struct {
        int64_t recheck_ns;
        int64_t doubted_ns; /* since when a newcomer has waited to learn if the holds will last */
        int64_t asked_ns;   /* when it last asked */
    } temporary;
    struct {
        struct timer timer;    /* for one that was put off */
        int64_t paid_until_ns; /* each refresh on demand moves this on */
        pid_t last_asker;
    } refresh;
    struct cluster *cluster; /* NULL for a local pool; see cluster.h */
    void (*release_cluster)(struct pool *pool);
    void *observer_data; /* one allocation, which is freed with the pool */
};

TAILQ_HEAD(pool_list, pool);
extern struct pool_list pools; /* by name */
extern uint32_t pool_count;

static inline bool pool_is_open(const struct pool *pool)
{
    return pool->state == POOL_OPEN || pool->state == POOL_CHANGING;
}

/* Work on it is under way, so it cannot be changed, shut or destroyed. */
static inline bool pool_is_busy(const struct pool *pool)
{
    return pool->state == POOL_MAKING || pool->state == POOL_CHANGING ||
           pool->state == POOL_DESTROYING;
}

static inline bool pool_is_destroyed(const struct pool *pool)
{
    return pool->state >= POOL_DESTROYING;
}

static inline bool pool_is_temporary(const struct pool *pool)
{
    return pool->settings.number[SB_SET_TEMPORARY];
}

/* All that a reboot leaves of a temporary pool is the tokens that it made, and its claims. */
static inline bool pool_needs_backup(const struct pool *pool)
{
    return !pool_is_temporary(pool) || pool->settings.text[SB_SET_CLUSTER] ||
           sb_kind_traits(pool->settings.kind)->outlasts_reboot;
}

static inline const struct sb_bag *pool_bag(struct pool *pool)
{
    return segment_bag(&pool->segment);
}

static inline uint32_t pool_limit(const struct pool *pool)
{
    return capacity_limit(&pool->capacity);
}

static inline struct pool *pool_of(const struct member *member)
{
    return CONTAINER_OF(member->all, struct pool, members);
}

struct pool *pool_find(const char *name);

/* Lists a shut pool with no settings and no files. NULL if there is no memory. */
struct pool *pool_add(const char *name);
/* Frees it, and leaves its files. */
void pool_forget(struct pool *pool);
/* Removes its files, and frees it. */
void pool_erase(struct pool *pool);
/* Leaves the pools for the next daemon. */
void pools_release(void);

/* Writes this record with the pool's settings, and then makes it the pool's. */
int pool_save(struct pool *pool, const struct record *record, struct sb_error *error);

/* If the record says that it has a lifecycle, gets all that this needs for the record's size. */
int pool_prepare_lifecycle(struct pool *pool, const struct record *record, struct sb_error *error);
void pool_drop_lifecycle(struct pool *pool);

/* Comes before a member is admitted. -EADDRINUSE if another pool of its name is in use. */
int pool_take_guard(struct pool *pool, struct sb_error *error);
/* The same check, before anything is made or destroyed. */
int pool_check_guard(const struct pool *pool, struct sb_error *error);
/* Lets the guard go in a moment, unless the pool has members then. */
void pool_release_guard_soon(struct pool *pool);

/* For an open pool. */
int pool_pause(struct pool *pool, bool paused, struct sb_error *error);

void pool_shut(struct pool *pool, const char *why);
void pool_shut_if_damaged(struct pool *pool);

#endif
