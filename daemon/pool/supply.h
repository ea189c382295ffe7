/*
 * Which slots circulate. Worked out afresh from the settings and the words each time, so a daemon
 * may be killed at any step and its successor just does it again.
 */
#ifndef SB_POOL_SUPPLY_H
#define SB_POOL_SUPPLY_H

#include "daemon/pool/pool.h"

/* Fills a new segment. */
void supply_stock(struct pool *pool);

/*
 * Brings the segment in line with the settings. Holders keep what they have; while slots that
 * have been withdrawn are still held, as many others stay parked, to keep the pool at its limit.
 */
void supply_update(struct pool *pool);

/* After a member or a death may have parked a slot, or asked for one. */
void supply_attend(struct pool *pool);

void supply_write_value(struct pool *pool, uint32_t index, const char *value);
/* A copy that ends with a NUL, whatever the file holds. "" unless the pool has values. */
void supply_value(const struct pool *pool, uint32_t index, char value[SB_VALUE_SIZE]);

#endif
