/*
 * How many slots a pool has, and which of them circulate. Three numbers are kept apart:
 *
 *   size      the slots that exist in the segment. It never falls
 *   limit     the `slots` setting. That many are *in service*, and the rest are *withdrawn*
 *   lendable  how many may circulate now: the limit, less a pause, the drained slots, and
 *             withdrawn slots still held
 *
 * A slot within the limit is *drained* while its value is among the record's drains. It keeps that
 * value, and is out of service. So is a slot of a cluster that this host has no claim on.
 *
 * All is worked out afresh from the settings and the words each time, so a daemon may be killed at
 * any step and its successor just does it again.
 */
#ifndef SB_POOL_CAPACITY_H
#define SB_POOL_CAPACITY_H

#include "daemon/pool/claims.h"

struct capacity {
    const struct record *record;
    const struct sb_settings *settings;
    struct segment *segment;
    struct lifecycle *lifecycle; /* NULL for a plain pool, which has no state for each slot */
    struct claims *claims;       /* in a cluster; without them it lends nothing */
    uint32_t lendable;
    struct timer timer; /* the lifecycle's */
    uint32_t drained;   /* how many slots, held ones too */
    bool is_adjusting;  /* the words do not match the limit yet, so update again */
    bool is_reserving;  /* a task is reserving buffers, so none may be given back */
};

static inline uint32_t capacity_size(const struct capacity *capacity)
{
    return capacity->record->slot_count;
}

static inline uint32_t capacity_limit(const struct capacity *capacity)
{
    return (uint32_t)capacity->settings->number[SB_SET_SLOTS];
}

/* These need a segment. */

/* What a drain calls the slot: its value, or else its number. False if it has no value now. */
bool capacity_value_at(const struct capacity *capacity, uint32_t index, char value[SB_VALUE_SIZE]);
bool capacity_is_drained(const struct capacity *capacity, uint32_t index);
/* Such as "2 is drained (ECC errors)", fit for a terminal; or "". */
struct sb_error capacity_describe_drains(const struct capacity *capacity);

/* Fills a new segment. One with a lifecycle or with drains lends nothing until it is updated. */
void capacity_fill(struct capacity *capacity);
/* Brings the segment in line with the settings. Holders keep what they have. */
void capacity_update(struct capacity *capacity);
/* After a client has reserved buffers, of which some may have been evicted meanwhile. */
void capacity_free_evicted(const struct capacity *capacity);
/* For when a member or a reclaim may have parked a slot, or asked for one. */
void capacity_notify(struct capacity *capacity);
/* Whether a plain pool has more parked slots than it should, as zeroed words would make it. */
bool capacity_has_lost_slots(const struct capacity *capacity, uint32_t parked);

#endif
