#include "daemon/store/drains.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A drain begins with its value, so this also compares a value with a drain. */
static int compare_values(const void *first, const void *second)
{
    return strverscmp(first, second);
}

static struct drain *find(const struct drains *drains, const char *value)
{
    return drains->count
               ? bsearch(value, drains->list, drains->count, sizeof(struct drain), compare_values)
               : NULL;
}

const struct drain *drains_find(const struct drains *drains, const char *value)
{
    return find(drains, value);
}

int drains_copy(struct drains *copy, const void *list, uint32_t count, struct sb_error *error)
{
    *copy = (struct drains){0};
    if (!count)
        return 0;
    copy->list = calloc(count, sizeof(struct drain));
    if (!copy->list)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    memcpy(copy->list, list, count * sizeof(struct drain));
    for (; copy->count < count; copy->count++) {
        struct drain *drain = &copy->list[copy->count];
        drain->value[SB_VALUE_SIZE - 1] = drain->reason[DRAIN_REASON_SIZE - 1] = '\0';
    }
    return 0;
}

int drains_put(struct drains *drains, const struct drain *drain, struct sb_error *error)
{
    drains_remove(drains, drain->value);
    if (drains->count == MAX_DRAINS)
        return sb_fail(error, -ENOSPC, "a pool has at most %u values drained", MAX_DRAINS);
    struct drain *longer = reallocarray(drains->list, drains->count + 1, sizeof(*drain));
    if (!longer)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    drains->list = longer;
    uint32_t at = drains->count++;
    for (; at && compare_values(&longer[at - 1], drain) > 0; at--)
        longer[at] = longer[at - 1];
    longer[at] = *drain;
    return 0;
}

void drains_remove(struct drains *drains, const char *value)
{
    struct drain *found = find(drains, value);
    if (found)
        memmove(found, found + 1,
                (size_t)(drains->list + --drains->count - found) * sizeof(*found));
}
