/* Joins a pool's policy to its words and to the maker of its kind of slot. */
#ifndef SB_POOL_LIFECYCLE_H
#define SB_POOL_LIFECYCLE_H

#include "daemon/pool/policy.h"
#include "daemon/pool/pool.h"

/* What the daemon has of one slot's thing. */
struct asset {
    void *chore;        /* the maker's, while one is under way */
    int connection;     /* or -1 */
    int64_t started_ns; /* its latest chore */
    uint64_t lent_generation;
    uint64_t born_generation;
    bool is_stuck; /* its destruction goes on, and the maker has said why */
};

struct lifecycle {
    struct policy policy;
    struct pool *pool;
    const struct maker *maker;
    struct asset *assets;
    uint32_t thing_room;
    uint32_t asset_room;
    struct timer timer;
    int journal;
    uint32_t unmet_demand;
    int64_t unmet_until_ns;
    int64_t last_check_ns; /* how long the last one that passed took */
    bool clearing;
    struct sb_error cause; /* of the last failure */
    bool cause_is_logged;
    bool cause_is_unclaimed; /* no failure has been reported since it was given */
    uint64_t made_when_failing;
};

/* How one kind of slot is made, checked, reset and destroyed. */
struct maker {
    enum chore_result (*start)(struct lifecycle *life, uint32_t index, enum stage chore);
    /* Takes on what was there before this lifecycle began. `word` is 0 if the pool is shut. */
    void (*adopt)(struct lifecycle *life, uint32_t index, uint64_t word);
    /* Lets go at the daemon's exit, leaving what its successor can take on. May be NULL. */
    void (*let_go)(struct lifecycle *life, uint32_t index);
    /* Whether an idle slot has broken by itself. May be NULL. */
    bool (*is_broken)(const struct lifecycle *life, uint32_t index);
    bool keeps_journal;
};

extern const struct maker buffer_maker;
extern const struct maker token_maker;
extern const struct maker connection_maker;

/* Gets all that a lifecycle of this many slots needs, so that the update cannot fail. */
int lifecycle_prepare(struct pool *pool, uint32_t slot_count, struct sb_error *error);
/* Brings it in line with the pool's settings, and takes on slots that it has not seen before. */
void lifecycle_update(struct pool *pool);
void lifecycle_stop(struct pool *pool);

/* From the supply: which slots are in service, and how many of them may circulate. Then runs. */
void lifecycle_plan(struct pool *pool, const uint8_t in_service[], uint8_t mask, uint32_t room);
/* Something has changed in the segment. */
void lifecycle_soon(struct pool *pool);

/*
 * For a pool with no segment and no members: destroys what was made. False while that is under
 * way; pool_on_cleared() is called when it is over.
 */
bool lifecycle_clear(struct pool *pool);

/* Whether nothing is made, or being done, in this slot. */
bool lifecycle_is_vacant(const struct pool *pool, uint32_t index);

/* For makers. Explaining comes before a failure is reported; alone, it says why destroying lasts.
 */
void lifecycle_chore_done(struct lifecycle *life, uint32_t index, bool succeeded);
enum chore_result lifecycle_explain(struct lifecycle *life, const struct sb_error *cause);
/* The usual adoption of a thing that is sound, by what its word says. */
void lifecycle_adopt_sound(struct lifecycle *life, uint32_t index, uint64_t word, int64_t age_ns);

#endif
