/* The part of lifecycle.h that destroys all that a pool has made. */
#include <stdio.h>

#include "daemon/pool/lifecycle.h"
#include "daemon/store/slot_journal.h"

bool lifecycle_clear(struct lifecycle *lifecycle)
{
    lifecycle->kind.is_clearing = true;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++) {
        struct slot_state *slot = &lifecycle->policy.slots[index];
        slot->in_service = slot->is_kept = slot->held = false;
    }
    policy_run(&lifecycle->policy, 0, sb_now_ns());
    for (uint32_t index = 0; index < lifecycle->policy.count; index++)
        if (!lifecycle_is_vacant(lifecycle, index))
            return false;
    return true;
}

bool lifecycle_is_undestroyed(const struct lifecycle *lifecycle, uint32_t index)
{
    return lifecycle->ops->is_undestroyed &&
           lifecycle->ops->is_undestroyed(&lifecycle->kind, index);
}

void lifecycle_retry_destroying(struct lifecycle *lifecycle)
{
    for (uint32_t index = 0; index < lifecycle->policy.count; index++)
        if (lifecycle_is_undestroyed(lifecycle, index))
            policy_adopt(&lifecycle->policy, index, 0, sb_now_ns());
}

uint32_t lifecycle_list_undestroyed(const struct lifecycle *lifecycle, char *list, size_t size)
{
    uint32_t count = 0;
    size_t used = 0;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++) {
        if (!lifecycle_is_undestroyed(lifecycle, index))
            continue;
        struct journal_entry entry = journal_read(lifecycle->kind.journal, index);
        if (used < size)
            used += (size_t)snprintf(list + used, size - used, "%s'%s'", count ? ", " : "",
                                     entry.value);
        count++;
    }
    return count;
}
