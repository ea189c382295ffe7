#include "client/lib/revocable.h"

#include <string.h>

#include "client/lib/fork_guard.h"
#include "shm/deadline.h"

struct sb_kept_value {
    uint64_t granted;
    uint32_t index;
    LIST_ENTRY(sb_kept_value) link;
    char text[SB_VALUE_SIZE];
};

/* Not over a later holder's mark, if this grant has been revoked already. */
static void mark_token(const struct sb_handle *handle, struct sb_grant grant)
{
    _Atomic uint64_t *at = sb_token_mark_at(&handle->bag, grant.index);
    uint64_t mark = sb_token_mark(grant.word, handle->pool->incarnation);
    uint64_t seen = atomic_load(at);
    while (sb_slot_is_held(&handle->bag, grant.index, grant.word) &&
           !atomic_compare_exchange_strong(at, &seen, mark)) {
    }
}

const char *sb_value_keep(struct sb_handle *handle, struct sb_grant grant, const char *value)
{
    struct sb_kept_value *kept = malloc(sizeof(*kept));
    if (!kept)
        return NULL;
    *kept = (struct sb_kept_value){.granted = grant.word, .index = grant.index};
    memcpy(kept->text, value, SB_VALUE_SIZE - 1);
    mark_token(handle, grant);
    sb_fork_guard_lock();
    LIST_INSERT_HEAD(&handle->kept_values, kept, link);
    sb_fork_guard_unlock();
    return kept->text;
}

void sb_value_drop(struct sb_handle *handle, uint32_t index, uint64_t granted)
{
    uint64_t mark = sb_token_mark(granted, handle->pool->incarnation);
    atomic_compare_exchange_strong(sb_token_mark_at(&handle->bag, index), &mark, 0);
    struct sb_kept_value *kept = NULL;
    sb_fork_guard_lock();
    LIST_FOREACH (kept, &handle->kept_values, link)
        if (kept->index == index && kept->granted == granted)
            break;
    if (kept)
        LIST_REMOVE(kept, link);
    sb_fork_guard_unlock();
    free(kept);
}

void sb_values_drop_all(struct sb_handle *handle)
{
    while (!LIST_EMPTY(&handle->kept_values))
        sb_value_drop(handle, LIST_FIRST(&handle->kept_values)->index,
                      LIST_FIRST(&handle->kept_values)->granted);
}
