#include "common/queue_bounds.h"

#include <errno.h>
#include <string.h>

#include "common/quantity.h"

int sb_bounds_next(const struct sb_setting *setting, struct sb_values *list)
{
    struct sb_error ignored;
    int rc = sb_values_next(list, &ignored);
    if (rc != 1)
        return rc;
    uint64_t bound = setting->least;
    char *colon = strchr(list->value, ':');
    if (colon) {
        *colon = '\0';
        rc = sb_parse_quantity(colon + 1, SB_PLAIN_NUMBER, &bound);
    }
    bool is_valid = rc >= 0 && bound && bound <= SB_MAX_SLOTS;
    return is_valid ? (int)bound : -EINVAL;
}

uint32_t sb_bounds_find(const struct sb_setting *setting, const char *text, const char *queue)
{
    struct sb_values list = {.rest = text};
    for (int bound = 0; (bound = sb_bounds_next(setting, &list)) > 0;)
        if (!strcmp(list.value, queue))
            return (uint32_t)bound;
    return 0;
}

int sb_bounds_parse(const struct sb_setting *setting, const char *text, struct sb_error *error)
{
    struct sb_values list = {.rest = text};
    int rc = 0;
    /* Counted first, since a range can stand for billions of names. */
    for (uint32_t count = 0; sb_bounds_next(setting, &list) > 0; count++)
        if (count == SB_MAX_QUEUES)
            return sb_fail(error, -EINVAL, "%s: a pool has at most %u queues", setting->name,
                           SB_MAX_QUEUES);
    for (list = (struct sb_values){.rest = text}; (rc = sb_bounds_next(setting, &list)) > 0;)
        if (sb_bounds_find(setting, list.rest, list.value))
            return sb_fail(error, -EINVAL, "%s: '%.64s' is listed twice", setting->name,
                           list.value);
    if (rc == 0)
        return 0;
    return sb_fail(error, -EINVAL,
                   "%s: '%.64s' is not a list of QUEUE:N, such as frames:4,results:1, with each N "
                   "from 1 to %u",
                   setting->name, text, SB_MAX_SLOTS);
}

static bool is_within(const struct sb_setting *setting, const char *part, const char *whole)
{
    struct sb_values list = {.rest = part};
    for (int bound = 0; (bound = sb_bounds_next(setting, &list)) > 0;)
        if (sb_bounds_find(setting, whole, list.value) != (uint32_t)bound)
            return false;
    return true;
}

bool sb_bounds_are_same(const struct sb_setting *setting, const char *first, const char *second)
{
    return is_within(setting, first, second) && is_within(setting, second, first);
}
