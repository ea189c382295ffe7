/*
 * Values, as the wait list knows them. A borrower may pick the values that it will accept. Whoever
 * returns a slot must then know who can use it, without the daemon. So each value has a key, which
 * is a 64-bit hash of its text. The daemon keeps the key beside the slot's word, and a waiter keeps
 * the keys of its picks beside its cell. In a pool of counts, a slot's value is its index.
 *
 * The daemon changes a slot's key only while the slot is parked, so the key of a held slot is true.
 * A waiter writes its picks before it first arms its cell, which publishes them.
 */
#ifndef SB_SHM_PICK_H
#define SB_SHM_PICK_H

#include "shm/bag.h"

/* What tells a pool's slots apart. */
enum sb_naming {
    SB_UNNAMED,
    SB_NAMED_BY_INDEX,
    SB_NAMED_BY_LIST,
    SB_NAMED_WHEN_MADE,
};

/* A borrower's picks: distinct keys, in rising order. */
struct sb_pick {
    uint32_t count;
    _Atomic uint64_t keys[SB_MAX_PICKS];
};

/* The same, wherever they are kept. With no keys it accepts any slot. */
struct sb_pick_view {
    uint32_t count;
    const _Atomic uint64_t *keys;
};

static inline struct sb_sharing *sb_sharing(const struct sb_bag *bag)
{
    return &bag->segment->sharing;
}

static inline enum sb_naming sb_naming(const struct sb_bag *bag)
{
    return (enum sb_naming)atomic_load(&sb_sharing(bag)->naming);
}

/* Never 0, which is the key of a slot that has no value yet. */
uint64_t sb_key_of_text(const char *value);
/* As this pool would know the value. */
uint64_t sb_value_key(const struct sb_bag *bag, const char *value);
uint64_t sb_slot_key(const struct sb_bag *bag, uint32_t index);
bool sb_slot_is_usable(const struct sb_bag *bag, uint32_t index);

/* False if it has no room for another. */
bool sb_pick_add(struct sb_pick *pick, uint64_t key);
/* `pick` may be NULL. */
struct sb_pick_view sb_pick_view(const struct sb_pick *pick);
bool sb_pick_accepts(struct sb_pick_view pick, uint64_t key);

/* Whether a borrower with no picks needs more slots than the pool lists different values. */
static inline bool sb_must_repeat_values(const struct sb_bag *bag, uint32_t need,
                                         struct sb_pick_view pick)
{
    return !pick.count && need > atomic_load(&sb_sharing(bag)->listed_count);
}

/* Between entering a cell and arming it. False if the file system has no room. */
bool sb_cell_set_pick(const struct sb_bag *bag, uint32_t cell, const struct sb_pick *pick);
struct sb_pick_view sb_cell_pick(const struct sb_bag *bag, uint32_t cell);

static inline uint32_t sb_cell_pick_count(const struct sb_bag *bag, uint32_t cell)
{
    return sb_cell_pick(bag, cell).count;
}

static inline bool sb_cell_accepts(const struct sb_bag *bag, uint32_t cell, uint32_t index)
{
    return sb_pick_accepts(sb_cell_pick(bag, cell), sb_slot_key(bag, index));
}

/*
 * The most different values that the pool could lend at once to one borrower with these picks, if
 * all came back and none was drained or failing. UINT32_MAX if that is not known yet.
 */
uint32_t sb_pick_most(const struct sb_bag *bag, struct sb_pick_view pick);

/* For the daemon, in a pool whose slots are named. It must then serve the waiters. */
void sb_slot_set_usable(const struct sb_bag *bag, uint32_t index, bool usable);
void sb_slot_set_value(const struct sb_bag *bag, uint32_t index, const char *value);
/* The keys of the distinct `values`, of which there are no more than slots. True if they changed.
 */
bool sb_list_keys(const struct sb_bag *bag, const uint64_t keys[], uint32_t count);

#endif
