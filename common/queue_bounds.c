#include "common/queue_bounds.h"

#include <errno.h>
#include <string.h>

#include "common/quantity.h"
#include "common/values.h"

/* Leaves the next queue's name in list->value. Gives its bound, 0 at the end, or -EINVAL. */
static int next_bound(const struct sb_setting *setting, struct sb_values *list)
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
    return is_valid && sb_check_name(list->value, &ignored) == 0 ? (int)bound : -EINVAL;
}

static uint32_t find_bound(const struct sb_setting *setting, const char *text, const char *queue)
{
    struct sb_values list = {.rest = text};
    for (int bound = 0; (bound = next_bound(setting, &list)) > 0;)
        if (!strcmp(list.value, queue))
            return (uint32_t)bound;
    return 0;
}

uint32_t sb_queue_bound(const struct sb_settings *settings, enum sb_key key, const char *queue)
{
    return find_bound(&sb_setting_table[key], settings->text[key], queue);
}

int sb_bounds_parse(const struct sb_setting *setting, const char *text, struct sb_error *error)
{
    struct sb_values list = {.rest = text};
    int rc = 0;
    for (uint32_t count = 0; (rc = next_bound(setting, &list)) > 0; count++) {
        if (count == SB_MAX_QUEUES)
            return sb_fail(error, -EINVAL, "%s: a pool has at most %u queues", setting->name,
                           SB_MAX_QUEUES);
        if (find_bound(setting, list.rest, list.value))
            return sb_fail(error, -EINVAL, "%s: '%.64s' is there twice", setting->name, list.value);
    }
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
    for (int bound = 0; (bound = next_bound(setting, &list)) > 0;)
        if (find_bound(setting, whole, list.value) != (uint32_t)bound)
            return false;
    return true;
}

bool sb_bounds_are_same(const struct sb_setting *setting, const char *first, const char *second)
{
    return is_within(setting, first, second) && is_within(setting, second, first);
}

static int check_queues(const struct sb_settings *settings, enum sb_key key, enum sb_key other,
                        struct sb_error *error)
{
    const struct sb_setting *setting = &sb_setting_table[key];
    struct sb_values list = {.rest = settings->text[key]};
    while (next_bound(setting, &list) > 0) {
        if (!sb_values_have(settings->text[SB_SET_QUEUES], list.value))
            return sb_fail(error, -EINVAL, "%s: '%.64s' is not one of the pool's queues (%.160s)",
                           setting->name, list.value, settings->text[SB_SET_QUEUES]);
        if (sb_queue_bound(settings, other, list.value))
            return sb_fail(error, -EINVAL, "%s: '%.64s' is in %s too; a queue has one or the other",
                           setting->name, list.value, sb_setting_table[other].name);
    }
    return 0;
}

int sb_bounds_check_queues(const struct sb_settings *settings, struct sb_error *error)
{
    int rc = check_queues(settings, SB_SET_MAX_DEPTH, SB_SET_KEEP_LATEST, error);
    return rc < 0 ? rc : check_queues(settings, SB_SET_KEEP_LATEST, SB_SET_MAX_DEPTH, error);
}
