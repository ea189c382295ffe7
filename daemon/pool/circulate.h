/*
 * The one place that decides which slots circulate. A plain pool runs it straight on its words
 * (capacity.c), with no state for each slot. A pool with a lifecycle runs it on the policy's
 * stages.
 */
#ifndef SB_POOL_CIRCULATE_H
#define SB_POOL_CIRCULATE_H

#include <stdbool.h>
#include <stdint.h>

/* What the plan of capacity.c says of a slot. */
#define IN_SERVICE 0x1u
#define WAS_HELD 0x2u
#define DRAINED 0x4u
#define UNCLAIMED 0x8u  /* it would be in service or drained, but is not this host's to lend */
#define CLAIMED 0x10u   /* only while the claims are being applied */
#define HAS_CLAIM 0x20u /* likewise, and even if that claim is leaving */

/* Each is false, and does nothing, for a slot that is out of service. */
struct circulate_ops {
    bool (*is_circulating)(void *context, uint32_t index);
    /* Parks the slot if it is idle. With `recall`, a held one will be parked at its return. */
    bool (*park)(void *context, uint32_t index, bool recall);
    /* Unparks the slot if it is parked, and fit to lend. */
    bool (*unpark)(void *context, uint32_t index);
};

/*
 * Lets `lendable` of the slots circulate. Borrowers prefer low indexes, so it parks from the top.
 * False if more than that are held, in which case all of those have been recalled.
 */
static inline bool circulate(const struct circulate_ops *ops, void *context, uint32_t count,
                             uint32_t lendable)
{
    uint32_t circulating = 0;
    for (uint32_t index = 0; index < count; index++)
        circulating += ops->is_circulating(context, index);
    for (int recall = 0; recall <= 1; recall++)
        for (uint32_t index = count; circulating > lendable && index-- > 0;)
            if (ops->is_circulating(context, index))
                circulating -= ops->park(context, index, recall);
    for (uint32_t index = 0; index < count && circulating < lendable; index++)
        circulating += ops->unpark(context, index);
    return circulating <= lendable;
}

#endif
